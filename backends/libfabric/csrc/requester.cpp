// Turns the ring's posts into writes, reads and requests, and completes them in order.
#include <algorithm>

#include "queue.hpp"

namespace gpunetio::ofi {

namespace {

// Puts that are waiting together share one write, and gets one read, as far as the provider's limits allow.
constexpr size_t kMostGathered = 4;

bool has_local(uint64_t verb) { return verb != GPUNETIO_OFI_PUT_VALUE && verb != GPUNETIO_OFI_SIGNAL; }
bool is_atomic(uint64_t verb) { return verb == GPUNETIO_OFI_FETCH_ADD || verb == GPUNETIO_OFI_COMPARE_SWAP; }
bool is_transfer(uint64_t verb) { return verb <= GPUNETIO_OFI_GET; }
bool moves_data(Kind kind) { return kind != Kind::signal && kind != Kind::look_up; }

constexpr Kind kRequestFor[] = {Kind::write,     Kind::write,        Kind::read, Kind::signal,
                                Kind::fetch_add, Kind::compare_swap, Kind::send};  // by verb

}  // namespace

uint64_t Queue::post(uint64_t index, uint64_t end) {
    while (index != end && !stopped_ && !theirs_.refusal && issued_ - retired_ < GPUNETIO_OFI_WINDOW &&
           advance(index, end)) {
    }
    retire();
    return index;
}

Queue::Access Queue::examine(const gpunetio_ofi_post& post) const {
    Access access;
    if (post.verb > GPUNETIO_OFI_SEND) return {GPUNETIO_OFI_GARBLED};
    if (has_local(post.verb)) {
        const Region* local = access.local = domain.find(post.local_region);
        if (!local || !local->holds(local->offset_of(post.local), post.bytes)) return {GPUNETIO_OFI_LOCAL_CLOSED};
        if ((post.verb == GPUNETIO_OFI_GET || is_atomic(post.verb)) && !(local->rights & GPUNETIO_OFI_WRITABLE))
            return {GPUNETIO_OFI_LOCAL_READ_ONLY};
    }
    if (post.verb == GPUNETIO_OFI_SEND || !post.bytes) return access;
    auto found = grants_.find(post.remote_region);
    if ((access.unknown = found == grants_.end())) return access;
    const Grant* remote = access.remote = &found->second;
    const uint32_t right = post.verb == GPUNETIO_OFI_GET ? GPUNETIO_OFI_PEER_READS : GPUNETIO_OFI_PEER_WRITES;
    if (!(remote->rights & right) || post.remote > remote->bytes || post.bytes > remote->bytes - post.remote)
        return {GPUNETIO_OFI_REMOTE_DENIED};
    access.direct = is_transfer(post.verb) && remote->direct && (!access.local || access.local->direct);
    return access;
}

// Starts one piece. False if that must wait.
bool Queue::advance(uint64_t& index, uint64_t end) {
    const gpunetio_ofi_post& post = entry(index);
    const Access access = examine(post);
    if (uint32_t failure = link.broken() ? link.broken() : access.failure) {
        if (retired_ == issued_) fail(failure);  // earlier posts get their tickets first
        return false;
    }
    if (is_transfer(post.verb) && !post.bytes) {
        next_piece(Operation::write, ++index).done = true;
        ++issued_;
        return true;
    }
    if (access.unknown) return look_up(index), false;
    if (!access.direct) return start_request(index, access);
    const Bundling bundling = start_bundle(index, end, access);
    return bundling == Bundling::unsuited ? start_transfer(index, end, access) : bundling == Bundling::started;
}

bool Queue::start_transfer(uint64_t& index, uint64_t end, Access access) {
    const bool is_get = entry(index).verb == GPUNETIO_OFI_GET;
    // The provider would serve this before the peer's thread gets to an earlier request for the same bytes.
    if (data_requests_ || (is_get && overtakable_) || mine_.obeyed != theirs_.revocations) return false;

    const fi_info& info = *domain.provider.info;
    const uint64_t longest = std::min<uint64_t>(kLongestPiece, info.ep_attr->max_msg_size);
    const size_t most = std::min({kMostGathered, info.tx_attr->iov_limit, info.tx_attr->rma_iov_limit});
    auto gathers = [=](const gpunetio_ofi_post& post, const Access& checked) {
        return post.verb == (is_get ? GPUNETIO_OFI_GET : GPUNETIO_OFI_PUT) && post.bytes <= longest / most &&
               checked.joins_hosts();
    };
    // A provider's promise of order does not reach from host memory to a GPU's.
    const bool overtakable = !is_get && (!domain.ordered || access.remote->on_gpu);

    iovec local[kMostGathered];
    void* descriptors[kMostGathered];
    fi_rma_iov remote[kMostGathered];
    size_t count = 0;
    uint64_t next = index, started = started_bytes_;
    for (;;) {
        const gpunetio_ofi_post& post = entry(next);
        const uint64_t bytes = std::min(post.bytes - started, longest);
        if (access.local) {
            fid_mr* registration = link.registration(post.local_region, *access.local);
            if (!registration) return false;
            local[count] = {reinterpret_cast<void*>(post.local + started), bytes};
            descriptors[count] = fi_mr_desc(registration);
            last_use_[post.local_region] = issued_ + 1;
        } else {
            *link.value_word(issued_) = post.value;
            local[count] = {link.value_word(issued_), bytes};
            descriptors[count] = link.own_descriptor();
        }
        remote[count++] = {access.remote->base + post.remote + started, bytes, access.remote->key};
        if ((started += bytes) != post.bytes) break;
        started = 0;
        if (++next == end || count >= most || !gathers(post, access)) break;
        if (!gathers(entry(next), access = examine(entry(next)))) break;
    }

    Piece& piece = next_piece(is_get ? Operation::read : Operation::write, next);
    fi_msg_rma description{local, descriptors, count, 0, remote, count, nullptr, 0};
    if (!link.transfer(piece, description)) return false;
    ++issued_, ++transfers_;
    overtakable_ += piece.overtakable = overtakable;
    nudge_owed_ = true;
    index = next, started_bytes_ = started;
    return true;
}

bool Queue::start_request(uint64_t& index, const Access& access) {
    const gpunetio_ofi_post& post = entry(index);
    // This is what keeps a signal behind its data on a provider that orders nothing: it waits here until every
    // earlier write is delivery-complete.
    if (overtakable_) return false;
    Message* message = link.draft();
    if (!message || requests_.size() == kRequests) return false;
    if (post.verb == GPUNETIO_OFI_SEND && sends_ == theirs_.receives) return false;

    const uint64_t bytes = std::min<uint64_t>(post.bytes - started_bytes_, kPayloadBytes);
    Header& header = message->header;
    header.kind = kRequestFor[post.verb];
    header.region = post.remote_region;
    header.offset = post.remote + started_bytes_;
    header.bytes = header.kind == Kind::send ? post.bytes : bytes;
    header.value = header.kind == Kind::send && peer_is_here ? post.local : post.value;
    header.expected = post.expected;
    if (header.kind == Kind::write || header.kind == Kind::send) {
        header.payload_bytes = uint32_t(bytes);
        if (!access.local) memcpy(message->payload, &post.value, sizeof post.value);
        else if (!access.local->load(message->payload, access.local->offset_of(post.local) + started_bytes_, bytes))
            return fail(GPUNETIO_OFI_COPY), false;
    }

    const bool is_last = started_bytes_ + bytes == post.bytes;
    Piece& piece = next_piece(Operation::request, index + is_last);
    piece.region = post.local_region, piece.address = post.local + started_bytes_, piece.bytes = bytes;
    send_request(*message, piece);
    sends_ += is_last && post.verb == GPUNETIO_OFI_SEND;
    started_bytes_ = is_last ? 0 : started_bytes_ + bytes;
    index += is_last;
    return true;
}

void Queue::look_up(uint64_t index) {
    Message* message = link.draft();
    if (looking_up_ || !message || requests_.size() == kRequests) return;
    Piece& piece = next_piece(Operation::request, index);
    message->header.kind = Kind::look_up;
    message->header.region = piece.region = entry(index).remote_region;
    send_request(*message, piece);
    looking_up_ = true;
}

// It counts only once `issued_` passes it.
Queue::Piece& Queue::next_piece(Operation::Type type, uint64_t finishes) {
    Piece& piece = pieces_[issued_ % GPUNETIO_OFI_WINDOW] = {};
    piece.type = type;
    piece.finishes = finishes;
    return piece;
}

void Queue::send_request(Message& message, Piece& piece) {
    piece.kind = message.header.kind;
    message.header.piece = issued_++;
    requests_.push_back(&piece);
    data_requests_ += moves_data(piece.kind);
    tell();
}

void Queue::finish_transfer(Piece& piece) {
    piece.done = true;
    has_written_ |= piece.type == Operation::write;
    --transfers_;
    overtakable_ -= piece.overtakable;
}

void Queue::take_answer(const Message& message) {
    const Header& header = message.header;
    const Piece& piece = pieces_[header.piece % GPUNETIO_OFI_WINDOW];
    const bool awaited = header.piece - retired_ < issued_ - retired_ && piece.type == Operation::request && !piece.done;
    const bool fetches = piece.kind == Kind::read || piece.kind == Kind::fetch_add || piece.kind == Kind::compare_swap;
    if (awaited && piece.kind == Kind::look_up && header.payload_bytes == sizeof(Grant)) {
        memcpy(&grants_[piece.region], message.payload, sizeof(Grant));
        looking_up_ = false;
    } else if (awaited && piece.kind == Kind::gather && header.bytes == piece.bytes) {
        unpack_gets(piece);
    } else if (awaited && fetches && header.payload_bytes == piece.bytes) {
        const Region* region = domain.find(piece.region);
        if (!region) return discard(GPUNETIO_OFI_LOCAL_CLOSED);
        if (!region->store(region->offset_of(piece.address), message.payload, piece.bytes))
            discard(GPUNETIO_OFI_COPY);
    } else {
        link.note_break(GPUNETIO_OFI_GARBLED);
    }
}

// An answer was lost, so no further ticket may complete.
void Queue::discard(uint32_t why) {
    ceiling_ = progress_->posts;
    fail(why);
}

void Queue::take_count(uint64_t executed) {
    if (executed - theirs_.executed > requests_.size()) return link.note_break(GPUNETIO_OFI_GARBLED);
    for (uint64_t count = theirs_.executed; count != executed; ++count, requests_.pop_front()) {
        Piece& piece = *requests_.front();
        piece.done = true;
        data_requests_ -= moves_data(piece.kind);
        if (piece.kind == Kind::scatter || piece.kind == Kind::gather) trays_taken_ &= ~(1u << piece.tray);
    }
}

void Queue::retire() {
    const uint64_t before = retired_;
    while (retired_ != issued_ && pieces_[retired_ % GPUNETIO_OFI_WINDOW].done) ++retired_;
    if (retired_ == before) return;
    gpunetio_report_progress(report_);
    const uint64_t finished = std::min(ceiling_, pieces_[(retired_ - 1) % GPUNETIO_OFI_WINDOW].finishes);
    __atomic_store_n(&progress_->posts, finished, __ATOMIC_RELEASE);  // releases fetched bytes to kernels
}

}  // namespace gpunetio::ofi

// Many small puts, or gets, cross as one write between two trays and one request that lists their places.
//
// tcp takes at most four places in a write or read, and spends several system calls on each, at both ends. Copying
// small pages into a tray and out again costs less.
#include "queue.hpp"

namespace gpunetio::ofi {

namespace {

constexpr size_t kMostParts = kPayloadBytes / sizeof(Part);
// With fewer, the posts are too few or too long to repay the copies.
constexpr size_t kFewestParts = 16;

static_assert(kTrays < 32, "trays_taken_ has a bit for each, and one that is never set");

}  // namespace

Queue::Bundling Queue::start_bundle(uint64_t& index, uint64_t end, Access access) {
    const uint64_t verb = entry(index).verb, key = access.remote->tray_key;
    if (!key || !link.tray_key() || started_bytes_ || verb == GPUNETIO_OFI_PUT_VALUE) return Bundling::unsuited;
    // The rest of a run follows in a bundle too, since a write or read would first wait for the run to finish.
    const size_t fewest = data_requests_ && after_bundle_ == issued_ ? 1 : kFewestParts;
    if (end - index < fewest) return Bundling::unsuited;

    const unsigned number = __builtin_ctz(~trays_taken_);  // the lowest is the likeliest to be in the cache
    Message* message = link.draft();
    if (number == kTrays || !link.own_tray(number).done || !message || requests_.size() == kRequests || overtakable_)
        return Bundling::must_wait;

    Part theirs[kMostParts];
    std::vector<Part>& mine = own_parts_[number];
    uint64_t bytes = 0;
    for (mine.clear(); index + mine.size() != end && mine.size() < kMostParts;) {
        const gpunetio_ofi_post& post = entry(index + mine.size());
        if (post.verb != verb || post.bytes > kTrayBytes - bytes || !(access = examine(post)).joins_hosts()) break;
        theirs[mine.size()] = {post.remote_region, post.remote, post.bytes};
        mine.push_back({post.local_region, access.local->offset_of(post.local), post.bytes});
        bytes += post.bytes;
    }
    if (mine.size() < fewest) return Bundling::unsuited;

    Header& header = message->header;
    header.kind = verb == GPUNETIO_OFI_GET ? Kind::gather : Kind::scatter;
    header.offset = number;
    header.value = link.tray_key();
    header.payload_bytes = uint32_t(mine.size() * sizeof(Part));
    memcpy(message->payload, theirs, header.payload_bytes);
    if (header.kind == Kind::gather) {
        for (const Part& part : mine) last_use_[part.region] = issued_ + 1;
    } else {
        uint8_t* next = link.own_tray(number).start;
        for (const Part& part : mine) domain.find(part.region)->load(next, part.offset, part.bytes), next += part.bytes;
        link.send_tray(link.own_tray(number), bytes, key);
    }

    Piece& piece = next_piece(Operation::request, index += mine.size());
    piece.tray = number, piece.bytes = bytes;
    trays_taken_ |= 1u << number;
    send_request(*message, piece);
    if (mine.size() >= kFewestParts) after_bundle_ = issued_;
    return Bundling::started;
}

void Queue::unpack_gets(const Piece& piece) {
    const uint8_t* next = link.own_tray(piece.tray).start;
    for (const Part& part : own_parts_[piece.tray]) {
        auto found = domain.regions.find(part.region);  // one that is closing waits for this piece
        if (found == domain.regions.end()) return discard(GPUNETIO_OFI_LOCAL_CLOSED);
        found->second.store(part.offset, next, part.bytes);
        next += part.bytes;
    }
}

// False while the provider may still be reading the tray that this request would fill.
bool Queue::has_tray_for(const Header& request) {
    return request.kind != Kind::gather || request.offset >= kTrays || !link.tray_key() ||
           link.peers_tray(request.offset).done;
}

uint32_t Queue::serve_bundle(const Message& request, Message& answer) {
    const Header& header = request.header;
    if (!link.tray_key() || header.offset >= kTrays || header.payload_bytes % sizeof(Part)) return GPUNETIO_OFI_GARBLED;
    const bool gathers = header.kind == Kind::gather;
    Tray& tray = link.peers_tray(header.offset);
    uint64_t bytes = 0;
    for (uint32_t at = 0; at < header.payload_bytes; at += sizeof(Part)) {
        Part part;
        memcpy(&part, request.payload + at, sizeof part);
        const Region* region = domain.find(part.region);
        if (!region) return GPUNETIO_OFI_REMOTE_CLOSED;
        if (!(region->rights & (gathers ? GPUNETIO_OFI_PEER_READS : GPUNETIO_OFI_PEER_WRITES)) ||
            !region->holds(part.offset, part.bytes))
            return GPUNETIO_OFI_REMOTE_DENIED;
        if (region->copier || part.bytes > kTrayBytes - bytes) return GPUNETIO_OFI_GARBLED;
        if (gathers) region->load(tray.start + bytes, part.offset, part.bytes);
        else region->store(part.offset, tray.start + bytes, part.bytes);
        bytes += part.bytes;
    }
    if (!gathers) return 0;
    link.send_tray(tray, bytes, header.value);
    answer.header.kind = Kind::data;
    answer.header.bytes = bytes;
    return 0;
}

}  // namespace gpunetio::ofi

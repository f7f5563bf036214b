#include "link.hpp"

namespace gpunetio::ofi {

namespace {

// Enough for a request and its tray, since the peer's own count says when it has run.
constexpr uint64_t kCheapestCompletion = FI_COMPLETION | FI_INJECT_COMPLETE;

uint32_t provider_failure(long number) { return GPUNETIO_OFI_PROVIDER | uint32_t(std::labs(number)) << 8; }

}  // namespace

Link::Link(gpunetio_ofi_domain& domain, uint64_t token) : domain_(domain), endpoint_(domain.provider), token_(token) {
    if (domain.provider.needs(FI_MR_LOCAL | FI_MR_HMEM))
        registration_ =
            domain.provider.enrol(memory_.get(), sizeof(Memory), FI_SEND | FI_RECV | FI_WRITE, -1, endpoint_.ep.get());
    for (Letter& letter : memory_->outgoing) letter.type = Operation::sending, free_.push_back(&letter);
    for (Letter& letter : memory_->incoming) letter.type = Operation::receiving, to_post_.push_back(&letter);
    if (domain.ordered && domain.provider.is_software()) make_trays();
    hand_over();
    check(-long(broken_ >> 8), "fi_recv");
}

void Link::make_trays() {
    constexpr uint64_t kBytes = 2 * kTrays * kTrayBytes;
    tray_memory_.reset(new uint8_t[kBytes]);
    tray_registration_ = domain_.provider.enrol(tray_memory_.get(), kBytes, FI_WRITE | FI_REMOTE_WRITE, -1, nullptr);
    for (unsigned i = 0; i < 2 * kTrays; ++i) {
        trays_[i].type = Operation::tray, trays_[i].done = true;
        trays_[i].start = &tray_memory_[i * kTrayBytes];
        trays_[i].target.addr = (i + kTrays) % (2 * kTrays) * kTrayBytes;  // the peer's halves are the other way round
    }
}

void Link::connect(const char* name, uint64_t token) {
    if (endpoint_.ep) endpoint_.connect(name);
    peer_token_ = token;
}

void Link::cut(uint32_t why) {
    note_break(why);
    bound_.clear();  // fi_mr(3): before the endpoint that they are bound to
    if (domain_.provider.needs(FI_MR_ENDPOINT)) registration_.reset();
    endpoint_.ep.reset();
    registration_.reset();
    tray_registration_.reset();
    inbox_.clear();
}

const Message* Link::peek() {
    return !inbox_.empty() && inbox_.begin()->first == received_ ? &inbox_.begin()->second->message : nullptr;
}

void Link::release() {
    to_post_.push_back(inbox_.begin()->second);
    inbox_.erase(inbox_.begin());
    ++received_;
}

Message* Link::draft() {
    if (free_.empty()) return nullptr;
    free_.back()->message.header = {};
    return &free_.back()->message;
}

void Link::send(const Standing& standing) {
    Header& header = free_.back()->message.header;
    header.to = peer_token_;
    header.from = token_;
    header.sequence = sent_++;
    header.standing = standing;
    to_send_.push_back(free_.back());
    free_.pop_back();
    hand_over();
}

void Link::send_tray(Tray& tray, uint64_t bytes, uint64_t key) {
    tray.done = false;
    tray.target.len = bytes, tray.target.key = key;
    to_send_.push_back(&tray);
}

bool Link::transfer(Operation& operation, fi_msg_rma& description) {
    description.addr = endpoint_.peer;
    description.context = &operation;
    fid_ep* ep = endpoint_.ep.get();
    // tcp places one write each time that it is polled. Without a completion there, the peer's thread would take that
    // pass for idle and sleep before the next.
    const bool shows = domain_.provider.is_software() && domain_.provider.info->domain_attr->cq_data_size;
    const uint64_t write_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE | (shows ? FI_REMOTE_CQ_DATA : 0);
    return attempt([&] {
        return operation.type == Operation::write ? fi_writemsg(ep, &description, write_flags)
                                                  : fi_readmsg(ep, &description, FI_COMPLETION);
    });
}

fid_mr* Link::registration(uint64_t number, const Region& region) try {
    if (region.registration || broken_) return region.registration.get();
    Owned<fid_mr>& bound = bound_[number];
    if (!bound) bound = region.enrol(domain_.provider, endpoint_.ep.get());
    return bound.get();
} catch (const std::exception&) {
    note_break(GPUNETIO_OFI_REGISTRATION);
    return nullptr;
}

// A provider that cannot reach the peer may say "try again" for ever, and dials anew each time.
template <class Call>
bool Link::attempt(Call call) {
    if (broken_ || (refusals_ && !refusals_->is_next_due())) return false;
    const ssize_t result = call();
    if (!result) {
        ++with_provider_;
        refusals_.reset();
    } else if (result != -FI_EAGAIN) {
        note_break(provider_failure(result));
    } else if (!with_provider_) {
        if (!refusals_) refusals_.emplace();
        if (refusals_->note_one() > domain_.connect_timeout) note_break(GPUNETIO_OFI_UNREACHABLE);
    }
    return !result;
}

void Link::hand_over() {
    for (; !to_post_.empty() && !broken_; to_post_.pop_back()) {
        Letter* letter = to_post_.back();
        const ssize_t result = fi_recv(endpoint_.ep.get(), &letter->message, sizeof(Message), own_descriptor(),
                                       FI_ADDR_UNSPEC, static_cast<Operation*>(letter));
        if (result == -FI_EAGAIN) break;
        if (result) note_break(provider_failure(result));
    }
    for (; !to_send_.empty(); to_send_.pop_front()) {
        Operation& next = *to_send_.front();
        if (!(next.type == Operation::tray ? start(static_cast<Tray&>(next)) : start(static_cast<Letter&>(next)))) break;
    }
}

bool Link::start(Letter& letter) {
    iovec bytes{&letter.message, sizeof(Header) + letter.message.header.payload_bytes};
    void* descriptor = own_descriptor();
    fi_msg description{&bytes, &descriptor, 1, endpoint_.peer, static_cast<Operation*>(&letter), 0};
    return attempt([&] { return fi_sendmsg(endpoint_.ep.get(), &description, kCheapestCompletion); });
}

bool Link::start(Tray& tray) {
    iovec bytes{tray.start, tray.target.len};
    void* descriptor = nullptr;
    fi_msg_rma description{&bytes, &descriptor, 1, endpoint_.peer, &tray.target, 1, static_cast<Operation*>(&tray), 0};
    return attempt([&] { return fi_writemsg(endpoint_.ep.get(), &description, kCheapestCompletion); });
}

void Link::sort_arrivals() {
    for (Letter* letter : arrived_) {
        const Header& header = letter->message.header;
        if (letter->bytes < sizeof(Header) || header.to != token_ || header.from != peer_token_)
            to_post_.push_back(letter);  // not from this queue's peer
        else if (letter->bytes != sizeof(Header) + header.payload_bytes || header.sequence < received_ ||
                 !inbox_.emplace(header.sequence, letter).second)
            note_break(GPUNETIO_OFI_GARBLED);
    }
    arrived_.clear();
}

void Link::take_error() {
    fi_cq_err_entry error{};
    fi_cq_readerr(endpoint_.cq.get(), &error, 0);
    note_break(provider_failure(error.err));
}

// The endpoint has one peer, so any error there is this link's.
void Link::take_event() {
    uint32_t kind;
    fi_eq_entry entry;
    if (fi_eq_read(endpoint_.eq.get(), &kind, &entry, sizeof entry, 0) != -FI_EAVAIL) return;
    fi_eq_err_entry error{};
    fi_eq_readerr(endpoint_.eq.get(), &error, 0);
    note_break(provider_failure(error.err));
}

}  // namespace gpunetio::ofi

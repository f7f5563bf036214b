// A queue's pass on the host thread, and its endings.
#include <utility>

#include "queue.hpp"

namespace gpunetio::ofi {

namespace {

// A software provider serves a peer's writes and reads only while it is polled, and reports no read and no part of a
// write. So a queue with those under way nudges its peer, whose thread then stays out of its sleep.
constexpr Clock::duration kNudgeEvery = 5ms, kStayAwake = 20ms, kStirEvery = 500us;
// It also says when writes have landed, which restarts the deadlines of the peer's waits.
constexpr Clock::duration kAnnounceEvery = 20ms;
// Only sending shows that a peer has died.
constexpr auto kProbeEvery = 250ms;

}  // namespace

Queue::Queue(gpunetio_ofi_domain& domain, const gpunetio_ofi_rings& rings, uint64_t token)
    : domain(domain),
      link(domain, token),
      posts_(reinterpret_cast<gpunetio_ofi_post*>(rings.posts)),
      receives_(reinterpret_cast<gpunetio_ofi_receive*>(rings.receives)),
      progress_(reinterpret_cast<gpunetio_ofi_progress*>(rings.progress)),
      receive_doorbell_(reinterpret_cast<uint32_t*>(rings.receive_doorbell)),
      report_(reinterpret_cast<gpunetio_report*>(rings.report)),
      depth_(rings.depth),
      first_index_(rings.first_index) {
    progress_->posts = progress_->receives = first_index_;
}

bool Queue::poll() {
    bool worked = link.progress([this](Operation& done) { finish_transfer(static_cast<Piece&>(done)); });
    if (!link.connected()) return worked;
    worked |= read_messages();
    retire();
    if (theirs_.leaving) link.note_break(GPUNETIO_OFI_PEER_CLOSED);
    if (link.broken()) {
        if (retired_ != issued_) fail(theirs_.refusal ? theirs_.refusal : link.broken());
        link.cut(link.broken());
        return worked;
    }
    if (theirs_.refusal && !transfers_) {
        fail(theirs_.refusal);
        retired_ = issued_;  // the rest will never run
        requests_.clear();
    }

    // Acquires the receives that kernels released with their doorbell.
    const uint32_t rung = __atomic_load_n(receive_doorbell_, __ATOMIC_ACQUIRE);
    mine_.receives += uint32_t(rung - uint32_t(first_index_ + mine_.receives));
    if (!transfers_) mine_.obeyed = theirs_.revocations;
    if (memcmp(&mine_, &told_, sizeof mine_) && !told_.leaving && link.draft()) tell();
    return keep_in_touch(worked);
}

bool Queue::read_messages() {
    bool any = false;
    for (const Message* message; (message = link.peek()); link.release(), any = true) {
        const Header& header = message->header;
        const bool is_answer = header.kind == Kind::grant || header.kind == Kind::data;
        const bool is_request = !is_answer && header.kind != Kind::news;
        Message* answer = link.draft();
        if (is_request && !(answer && has_tray_for(header))) break;

        if (header.standing.revocations != theirs_.revocations) grants_.clear();
        if (header.kind == Kind::news && header.value) gpunetio_report_incoming(report_);
        if (is_answer) take_answer(*message);
        take_count(header.standing.executed);
        theirs_ = header.standing;

        if (!is_request || mine_.refusal || mine_.leaving) continue;
        if ((mine_.refusal = execute(*message, *answer))) continue;
        ++mine_.executed;
        if (header.payload_bytes && header.kind != Kind::gather) gpunetio_report_incoming(report_);
        answer->header.piece = header.piece;
        if (answer->header.kind != Kind::news) tell();
    }
    return any;
}

// Sends the link's draft.
void Queue::tell() {
    link.send(told_ = mine_);
    last_told_ = Clock::now();
    nudge_owed_ = false;
}

// Whether the host thread should count this pass as work.
bool Queue::keep_in_touch(bool worked) {
    const Clock::time_point now = Clock::now();
    const bool nudge = (nudge_owed_ || (transfers_ && !has_failed())) && now - last_told_ > kNudgeEvery;
    const bool probe = retired_ != issued_ && now - last_told_ > kProbeEvery;
    const bool announce = has_written_ && now - last_announced_ > kAnnounceEvery;
    if (Message* news; (nudge || probe || announce) && link.all_sent() && !told_.leaving && (news = link.draft())) {
        news->header.value = std::exchange(has_written_, false);
        last_announced_ = now;
        tell();
    }
    if (worked) last_work_ = now;
    if (!worked && (now - last_work_ > kStayAwake || now - last_stir_ < kStirEvery)) return false;
    last_stir_ = now;
    return true;
}

void Queue::revoke(uint64_t region) {
    if (granted_.count(region)) ++mine_.revocations;
}

bool Queue::still_uses(uint64_t region) const {
    if (!link.endpoint().ep) return false;
    auto use = last_use_.find(region);
    return (use != last_use_.end() && use->second > retired_) ||
           (granted_.count(region) && theirs_.obeyed != mine_.revocations);
}

void Queue::forget(uint64_t region) {
    granted_.erase(region);
    last_use_.erase(region);
    link.forget(region);
}

void Queue::leave() { mine_.leaving = link.has_talked(); }

void Queue::fail(uint32_t code) {
    stopped_ = true;
    gpunetio_report_failure(report_, GPUNETIO_CAUSE_BACKEND, code);
}

bool Queue::has_failed() const {
    return __atomic_load_n(&report_->host_failure, __ATOMIC_RELAXED) ||
           __atomic_load_n(&report_->kernel_failure, __ATOMIC_RELAXED);
}

}  // namespace gpunetio::ofi

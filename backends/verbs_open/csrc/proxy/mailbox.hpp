// Signals without atomics: each is a record, written with an immediate, that the peer's thread applies and then
// confirms. docs/rc.md has the format.
#pragma once

#include <gpunetio/host.h>

#include <chrono>

#include "loopback.hpp"

namespace gpunetio::proxy {

class Mailbox {
public:
    // Of the QP's send queue, for requests that stand for no WQE.
    static constexpr uint64_t kOwnRequests = 4;

    Mailbox(const gpunetio_proxy_mailbox& spec, ibv_qp* qp, Loopback& loopback, gpunetio_report* report)
        : own_(spec.own), peer_(spec.peer), qp_(qp), loopback_(loopback), report_(report) {}
    Mailbox(const Mailbox&) = delete;
    ~Mailbox() {
        if (job_.running) loopback_.settle();
    }

    bool has_room() const { return sent_ - confirmed_ < kRecords; }
    bool awaits_peer() const { return confirmed_ != sent_; }
    // The first WQE that must not complete yet, or `end` if that is earlier.
    uint64_t first_unconfirmed(uint64_t end) const;
    // Fills in the request for WQE `index`. With no `add`, the peer only confirms that earlier writes have landed.
    void compose(uint64_t index, const Add* add, ibv_send_wr& request, ibv_sge& segment);

    // For the good CQEs of its receives and its answers.
    void take_immediate(uint32_t big_endian);
    void take_answer() { is_answering_ = false; }
    // Applies records, and answers. True if it found work.
    bool serve();

    uint32_t failure() const { return failure_; }
    void lose_qp() { has_qp_ = false; }
    // True while the peer may yet apply a record of ours, unless it has been silent for `patience`. From then on it applies
    // no more of the peer's, and is true while the peer has yet to hear of some.
    bool close(std::chrono::nanoseconds patience);

private:
    using Clock = std::chrono::steady_clock;
    static constexpr uint64_t kRecords = GPUNETIO_PROXY_RECORDS;

    bool post_receives();
    bool apply();
    bool answer();
    void post_answer(int opcode, uint32_t immediate);

    const gpunetio_proxy_region own_, peer_;
    ibv_qp* const qp_;
    Loopback& loopback_;
    gpunetio_report* const report_;

    uint64_t sent_ = 0, confirmed_ = 0;
    uint64_t indices_[kRecords];  // of each unconfirmed record's WQE
    Clock::time_point probe_due_{}, silent_since_{};  // the second counts only while the first is set

    uint64_t arrived_ = 0, started_ = 0, applied_ = 0, answered_ = 0, receives_ = 0;
    Loopback::Job job_;
    bool is_answering_ = false, refuses_ = false, has_refused_ = false, is_closed_ = false, has_qp_ = true;
    uint32_t failure_ = 0;
};

}  // namespace gpunetio::proxy

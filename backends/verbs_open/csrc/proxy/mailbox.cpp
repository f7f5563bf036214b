#include "mailbox.hpp"

#include <endian.h>

#include <algorithm>
#include <cstring>

namespace gpunetio::proxy {

namespace {

struct Record {
    uint64_t address, amount;
    uint32_t key, adds;
    uint64_t unused;
};
static_assert(sizeof(Record) == GPUNETIO_PROXY_RECORD_BYTES && __BYTE_ORDER == __LITTLE_ENDIAN);

// An immediate is one of these, above a count of records.
enum Kind : uint32_t { kRecord, kConfirmation, kRefusal };
constexpr unsigned kCountBits = 30;
constexpr uint32_t kCountMask = (1u << kCountBits) - 1;

constexpr uint64_t kReceives = 2 * GPUNETIO_PROXY_RECORDS;  // for the peer's records, and its answers to ours
static_assert(kReceives <= GPUNETIO_MLX5_MIN_DEPTH);
constexpr std::chrono::milliseconds kProbeInterval(100);

uint32_t immediate_of(Kind kind, uint64_t count) { return htobe32(kind << kCountBits | (count & kCountMask)); }

}  // namespace

uint64_t Mailbox::first_unconfirmed(uint64_t end) const {
    return awaits_peer() ? std::min(end, indices_[confirmed_ % kRecords]) : end;
}

void Mailbox::compose(uint64_t index, const Add* add, ibv_send_wr& request, ibv_sge& segment) {
    const uint64_t slot = sent_++ % kRecords;
    Record* const record = reinterpret_cast<Record*>(own_.address) + kRecords + slot;
    *record = add ? Record{add->address, add->amount, add->key, 1} : Record{};
    indices_[slot] = index;
    segment = {reinterpret_cast<uint64_t>(record), sizeof(Record), own_.local_key};
    request = {0, nullptr, &segment, 1, IBV_WR_RDMA_WRITE_WITH_IMM, 0, immediate_of(kRecord, sent_)};
    request.wr.rdma = {peer_.address + slot * sizeof(Record), peer_.remote_key};
}

void Mailbox::take_immediate(uint32_t big_endian) {
    const uint32_t immediate = be32toh(big_endian), kind = immediate >> kCountBits;
    const uint64_t news = (immediate - (kind == kRecord ? arrived_ : confirmed_)) & kCountMask;
    --receives_;
    if (kind == kRecord && news == 1 && arrived_ - applied_ < kRecords) {
        ++arrived_;
    } else if ((kind == kConfirmation || kind == kRefusal) && news <= sent_ - confirmed_) {
        confirmed_ += news;
        probe_due_ = {};
        if (kind == kRefusal) failure_ = GPUNETIO_MLX5_REMOTE_ACCESS;
    } else {
        failure_ = GPUNETIO_MLX5_BAD_RESPONSE;
    }
}

bool Mailbox::serve() {
    if (failure_) return false;
    bool worked = apply();
    if (has_qp_) worked |= post_receives(), worked |= answer();
    return worked;
}

bool Mailbox::close(std::chrono::nanoseconds patience) {
    // Queues close one after another, so a stopped peer's silence must not be sat out anew for each.
    const bool is_silent = probe_due_ != Clock::time_point{} && Clock::now() - silent_since_ >= patience;
    const bool is_working = has_qp_ && !failure_;
    if (is_working && awaits_peer() && !is_silent) return true;
    is_closed_ = true;
    return is_working && (started_ != answered_ || refuses_ || is_answering_);
}

bool Mailbox::post_receives() {
    if (receives_ == kReceives) return false;
    ibv_recv_wr request{id_of(kImmediate), nullptr, nullptr, 0}, *refused;
    for (; receives_ < kReceives && !failure_; ++receives_)
        if (qp_->context->ops.post_recv(qp_, &request, &refused)) failure_ = GPUNETIO_MLX5_POST_REFUSED;
    return true;
}

bool Mailbox::apply() {
    if (applied_ != started_) {
        if (job_.running && !loopback_.advance()) return true;
        if (job_.failure) failure_ = job_.failure;
        else applied_ = started_;
        return true;  // and other queues get their turn at the loopback
    }
    if (applied_ == arrived_ || refuses_ || is_closed_) return false;

    Add adds[kRecords];
    unsigned count = 0;
    while (applied_ + count < arrived_) {
        Record record;  // a copy, since the peer can write the slot at any time
        memcpy(&record, reinterpret_cast<Record*>(own_.address) + (applied_ + count) % kRecords, sizeof record);
        const Add add{record.address, record.amount, record.key};
        const Loopback::Way way = record.adds ? loopback_.way_of(add) : Loopback::Way::by_cpu;
        if (way == Loopback::Way::by_nic) {
            adds[count++] = add;
            continue;
        }
        if (count) break;
        if (way == Loopback::Way::refused) {
            refuses_ = true;
            gpunetio_report_failure(report_, GPUNETIO_CAUSE_BACKEND, GPUNETIO_MLX5_PEER_REFUSED);
            break;
        }
        // Releases the data that came before the record's CQE to whoever reads the signal.
        if (record.adds) __atomic_fetch_add(reinterpret_cast<uint64_t*>(add.address), add.amount, __ATOMIC_RELEASE);
        started_ = ++applied_;
    }
    if (count && loopback_.start_adds(job_, adds, count)) started_ += count;
    return true;
}

bool Mailbox::answer() {
    if (is_answering_) return false;
    if (has_refused_) {
        failure_ = GPUNETIO_MLX5_PEER_REFUSED;
    } else if (refuses_ || answered_ != applied_) {
        has_refused_ = refuses_;
        post_answer(IBV_WR_RDMA_WRITE_WITH_IMM, immediate_of(refuses_ ? kRefusal : kConfirmation, answered_ = applied_));
    } else if (awaits_peer()) {
        // A peer that died after its NIC took a record shows only when something more is sent to it.
        const Clock::time_point now = Clock::now();
        const bool is_timing = probe_due_ != Clock::time_point{};
        if (is_timing && now < probe_due_) return false;
        probe_due_ = now + kProbeInterval;
        if (is_timing) post_answer(IBV_WR_RDMA_WRITE, 0);
        else silent_since_ = now;
    } else {
        return false;
    }
    return true;
}

void Mailbox::post_answer(int opcode, uint32_t immediate) {
    ibv_send_wr request{id_of(kAnswer), nullptr, nullptr, 0, opcode, 0, immediate};
    request.wr.rdma = {peer_.address, peer_.remote_key};
    is_answering_ = true;
    if (!post_list(qp_, &request, 1)) failure_ = GPUNETIO_MLX5_POST_REFUSED;
}

}  // namespace gpunetio::proxy

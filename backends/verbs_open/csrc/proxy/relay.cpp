// Turns one queue's mlx5 WQEs into verbs work requests, in batches, and writes their CQEs back.
#include <gpunetio/host.h>

#include <algorithm>
#include <iterator>
#include <new>
#include <optional>

#include "../mlx5_rings.hpp"
#include "mailbox.hpp"

namespace gpunetio::proxy {

namespace {

// One call to the provider, and one CQE from the NIC, serve this many WQEs at most.
constexpr uint64_t kBatch = 128;
constexpr uint64_t kBatchBytes = 4 << 20;  // a batch ends once it has this much, so that its CQE shows progress
constexpr uint64_t kWqesAhead = 32;

// Only one thread relays a queue, and it may relay many, so they share these.
thread_local ibv_send_wr send_requests[kBatch];
thread_local ibv_recv_wr receive_requests[kBatch];
thread_local ibv_sge segments[kBatch];

// With a mailbox, immediates use up the QP's receives. So messages have a second QP, and only one of the two has WQEs
// in flight at a time, which keeps them in order.
class Relay {
public:
    explicit Relay(const gpunetio_proxy_queue& spec)
        : qp_(static_cast<ibv_qp*>(spec.qp)),
          messages_(qp_),
          cq_(static_cast<ibv_cq*>(spec.cq)),
          report_(static_cast<gpunetio_report*>(spec.report)),
          sends_(spec.rings.send, spec.depth, spec.rings.number),
          receives_(spec.rings.receive, spec.depth, spec.rings.number),
          discard_(spec.rings.discard),
          ring_key_(spec.rings.discard_key),
          depth_(spec.depth) {}

    ~Relay() {
        if (flush_.running) loopback_->settle();
    }

    void use(Loopback* loopback) { loopback_ = loopback; }

    void open_mailbox(const gpunetio_proxy_mailbox& spec) {
        messages_ = reinterpret_cast<ibv_qp*>(spec.messages);
        modify_qp_ = reinterpret_cast<decltype(modify_qp_)>(spec.modify_qp);
        mailbox_.emplace(spec, qp_, *loopback_, report_);
    }

    bool close_mailbox(std::chrono::nanoseconds patience) { return mailbox_ && mailbox_->close(patience); }

    uint64_t post(uint64_t first, uint64_t end) {
        if (broken_) return end;  // the report ends every wait
        const mlx5::Rings sends = sends_;  // stores to requests would make the compiler load members again
        ibv_send_wr* const requests = send_requests;
        ibv_sge* const sges = segments;
        const uint64_t limit = mailbox_ ? admit(first, std::min(end, first + kBatch)) : std::min(end, first + kBatch);
        uint64_t index = first, count = 0, bytes = 0;
        for (; index < limit && bytes < kBatchBytes; ++index) {
            if (index + kWqesAhead < end) sends.prefetch(index + kWqesAhead);
            ibv_send_wr& request = requests[count];
            if (mlx5::SendWqe write; sends.read_plain_write(index, write)) {  // apart, so that it stays in registers
                translate(write, request, sges[count]);
                bytes += write.data.bytes;
            } else if (mlx5::SendWqe wqe; !sends.read_send(index, wqe)) {
                if (is_flush(index)) continue;
                return fail(GPUNETIO_MLX5_LOCAL_OPERATION), end;
            } else {
                if (mlx5::is_atomic(wqe.opcode) && mailbox_) {
                    const bool is_signal = wqe.opcode == GPUNETIO_MLX5_FETCH_ADD && wqe.data.address == discard_;
                    if (!is_signal) return fail(GPUNETIO_PROXY_NO_ATOMICS), end;
                    if (!mailbox_->has_room()) break;
                    const Add add{wqe.remote, wqe.operand, wqe.remote_key};
                    mailbox_->compose(index, &add, request, sges[count]);
                } else {
                    translate(wqe, request, sges[count]);
                }
                if (mlx5::fetches(wqe.opcode)) sends.set_length(index, wqe.data.bytes);
                // A send may wait long for its receive, which must not hold up the CQE of what went before.
                if (wqe.opcode == GPUNETIO_MLX5_SEND && count) requests[count - 1].send_flags = IBV_SEND_SIGNALED;
                bytes += wqe.data.bytes;
            }
            request.wr_id = id_of(kWqe, index);
            link(request);
            ++count;
        }
        if (count) {
            requested_ = (requests[count - 1].wr_id >> kPurposeBits) + 1;
            if (!post_list(is_sending_ ? messages_ : qp_, requests, count)) fail(GPUNETIO_MLX5_POST_REFUSED);
            if (mailbox_) note_batch(requests[count - 1].opcode, bytes);
        }
        return sent_ = index;
    }

    bool poll() {
        if (broken_) return false;
        bool worked = post_receives();
        if (completed_ == sent_ && received_ == receives_posted_ && !flushed_ && !mailbox_) return worked;
        const uint64_t before = executed_ + completed_ + received_;
        ibv_wc found[16];
        int count = cq_->context->ops.poll_cq(cq_, std::size(found), found);
        for (int i = 0; i < count && !broken_; ++i) take(found[i]);
        if (count < 0) fail(GPUNETIO_MLX5_NIC_FAILED);
        if (broken_) return true;
        worked |= retire();
        if (executed_ + completed_ + received_ != before) gpunetio_report_progress(report_);
        if (mailbox_) {
            worked |= mailbox_->serve();
            if (mailbox_->failure()) fail(mailbox_->failure());
            flushed_ |= stopped_ && mailbox_->awaits_peer();
        }
        // A flush says only that something else failed, so it is the cause only if nothing better comes.
        if (!count && flushed_) fail(cause_);
        return worked || count;
    }

private:
    bool is_flush(uint64_t index) const { return loopback_ && sends_.send_opcode(index) == GPUNETIO_MLX5_DUMP; }
    bool is_message(uint64_t index) const { return sends_.send_opcode(index) == GPUNETIO_MLX5_SEND; }

    void translate(const mlx5::SendWqe& wqe, ibv_send_wr& request, ibv_sge& segment) const {
        // Inline data is sent from where it lies: the ring is registered, and the slot is not reused before it completes.
        segment = {wqe.data.address, wqe.data.bytes, wqe.data.is_inline ? ring_key_ : wqe.data.key};
        request.sg_list = &segment;
        request.num_sge = wqe.data.bytes != 0;
        if (mlx5::is_atomic(wqe.opcode)) {
            bool adds = wqe.opcode == GPUNETIO_MLX5_FETCH_ADD;
            request.opcode = adds ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP;
            request.wr.atomic = {wqe.remote, adds ? wqe.operand : wqe.compare, wqe.operand, wqe.remote_key};
        } else {
            request.opcode = wqe.opcode == GPUNETIO_MLX5_WRITE  ? IBV_WR_RDMA_WRITE
                             : wqe.opcode == GPUNETIO_MLX5_READ ? IBV_WR_RDMA_READ
                                                                  : IBV_WR_SEND;
            request.wr.rdma = {wqe.remote, wqe.remote_key};
        }
    }

    // With a mailbox: the end of the WQEs that can go now, all on one QP.
    uint64_t admit(uint64_t first, uint64_t end) {
        if (is_message(first) != is_sending_) {
            // A write's CQE proves only that the peer's NIC has it. A record's confirmation proves that it landed.
            if (needs_record_ && mailbox_->has_room()) {
                ibv_send_wr request;
                ibv_sge segment;
                mailbox_->compose(first, nullptr, request, segment);
                request.wr_id = id_of(kWqe, first - 1);
                needs_record_ = false;
                if (!post_list(qp_, &request, 1)) fail(GPUNETIO_MLX5_POST_REFUSED);
            }
            if (completed_ != first || mailbox_->awaits_peer()) return first;
            is_sending_ = !is_sending_;
        }
        if (executed_ < marks_[0]) return first;
        const uint64_t room = is_sending_ ? uint64_t(GPUNETIO_PROXY_MESSAGES) : depth_ - Mailbox::kOwnRequests;
        uint64_t index = first;
        while (index < std::min(end, completed_ + room) && is_message(index) == is_sending_) ++index;
        return index;
    }

    // Answers to the peer queue up behind our own posts, so `admit` keeps those to about two large batches.
    void note_batch(int last_opcode, uint64_t bytes) {
        needs_record_ = !is_sending_ && last_opcode != IBV_WR_RDMA_WRITE_WITH_IMM;
        if ((unmarked_bytes_ += bytes) < kBatchBytes) return;
        marks_[0] = marks_[1], marks_[1] = requested_, unmarked_bytes_ = 0;
    }

    bool post_receives() {
        const uint64_t room = mailbox_ ? GPUNETIO_PROXY_MESSAGES - (receives_posted_ - received_) : kBatch;
        uint64_t count = 0;
        for (; count < room && receives_.has_receive(receives_posted_); ++count, ++receives_posted_) {
            mlx5::DataSegment data = receives_.read_receive(receives_posted_);
            segments[count] = {data.address, data.bytes, data.key};
            receive_requests[count] = {id_of(kReceive, receives_posted_), receive_requests + count + 1, segments + count,
                                       data.bytes != 0};
        }
        if (!count) return false;
        receive_requests[count - 1].next = nullptr;
        ibv_recv_wr* refused;
        if (messages_->context->ops.post_recv(messages_, receive_requests, &refused)) fail(GPUNETIO_MLX5_POST_REFUSED);
        return true;
    }

    void take(const ibv_wc& cqe) {
        const Purpose purpose = purpose_of(cqe.wr_id);
        const uint64_t index = cqe.wr_id >> kPurposeBits;
        const bool succeeded = cqe.status == IBV_WC_SUCCESS, was_flushed = cqe.status == IBV_WC_WR_FLUSH_ERR;
        if (purpose == kImmediate || purpose == kAnswer) {
            if (!succeeded) {  // no post has failed by that, so the cause waits for one
                if (!was_flushed) cause_ = code_of(cqe);
                stop_qps();
            } else if (purpose == kImmediate) {
                mailbox_->take_immediate(cqe.imm_data);
            } else {
                mailbox_->take_answer();
            }
        } else if (was_flushed) {
            flushed_ = true;
        } else if (purpose == kReceive) {
            if (!succeeded) return fail(code_of(cqe));
            receives_.set_length(index, cqe.byte_len);
            receives_.complete(index, GPUNETIO_MLX5_RESPONDER_SEND, 0);
            ++received_;
            gpunetio_report_incoming(report_);
        } else {
            // A CQE, even a failed one, also stands for the unsignalled requests before it.
            if (!flushed_) executed_ = std::max(executed_, index + succeeded);
            if (!succeeded) retire(), fail(code_of(cqe));
        }
    }

    // Writes CQEs, in order. One flush serves every flush WQE that was waiting only for it. True if there is work.
    bool retire() {
        uint64_t end = executed_ >= requested_ ? sent_ : executed_;
        if (mailbox_) end = mailbox_->first_unconfirmed(end);
        const bool worked = completed_ < end;
        for (; completed_ < end; ++completed_) {
            if (is_flush(completed_)) {
                if (completed_ >= flush_end_) {
                    if (loopback_->start_flush(flush_)) flush_end_ = end;
                    break;
                }
                if (flush_.running && !loopback_->advance()) break;
                if (flush_.failure) return fail(flush_.failure), true;
            }
            sends_.complete(completed_, GPUNETIO_MLX5_REQUESTER, sends_.send_opcode(completed_));
        }
        return worked;
    }

    void fail(uint32_t code) {
        broken_ = true;
        gpunetio_report_failure(report_, GPUNETIO_CAUSE_BACKEND, code);
        stop_qps();
    }

    // When one of the two QPs fails, the peer must not find the other working.
    void stop_qps() {
        if (!mailbox_ || stopped_) return;
        stopped_ = true;
        mailbox_->lose_qp();
        ibv_qp_attr attributes{IBV_QPS_ERR};
        for (ibv_qp* qp : {qp_, messages_}) modify_qp_(qp, &attributes, IBV_QP_STATE);
    }

    ibv_qp* const qp_;
    ibv_qp* messages_;
    ibv_cq* const cq_;
    gpunetio_report* const report_;
    const mlx5::Rings sends_, receives_;
    const uint64_t discard_;
    const uint32_t ring_key_, depth_;

    // Ends of the WQEs: that were read; that became requests; whose requests the NIC finished; that have our CQE.
    uint64_t sent_ = 0, requested_ = 0, executed_ = 0, completed_ = 0;
    uint64_t receives_posted_ = 0, received_ = 0;
    bool flushed_ = false, broken_ = false;
    uint32_t cause_ = GPUNETIO_MLX5_FLUSHED;

    Loopback* loopback_ = nullptr;
    Loopback::Job flush_;
    uint64_t flush_end_ = 0;

    std::optional<Mailbox> mailbox_;
    int (*modify_qp_)(ibv_qp*, ibv_qp_attr*, int) = nullptr;
    uint64_t marks_[2] = {}, unmarked_bytes_ = 0;
    bool is_sending_ = false, needs_record_ = false, stopped_ = false;
};

}  // namespace
}  // namespace gpunetio::proxy

using gpunetio::proxy::Relay;

void* gpunetio_proxy_create(const gpunetio_proxy_queue* spec) { return new (std::nothrow) Relay(*spec); }

void gpunetio_proxy_destroy(void* relay) { delete static_cast<Relay*>(relay); }

uint64_t gpunetio_proxy_post(void* relay, uint64_t first, uint64_t end) {
    return static_cast<Relay*>(relay)->post(first, end);
}

int gpunetio_proxy_poll(void* relay) { return static_cast<Relay*>(relay)->poll(); }

void gpunetio_proxy_use_loopback(void* relay, void* loopback) {
    static_cast<Relay*>(relay)->use(static_cast<gpunetio::proxy::Loopback*>(loopback));
}

void gpunetio_proxy_open_mailbox(void* relay, const gpunetio_proxy_mailbox* spec) {
    static_cast<Relay*>(relay)->open_mailbox(*spec);
}

int gpunetio_proxy_close_mailbox(void* relay, uint64_t patience_ns) {
    return static_cast<Relay*>(relay)->close_mailbox(std::chrono::nanoseconds(patience_ns));
}

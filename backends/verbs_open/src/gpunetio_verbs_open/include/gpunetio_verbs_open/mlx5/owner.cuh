// Posts to a send queue that one thread or warp has to itself. Each lane holds the same indices, in registers.
#pragma once

#include <gpunetio/rdma/backend.cuh>
#include <gpunetio_verbs_open/mlx5/doorbells.cuh>
#include <gpunetio_verbs_open/mlx5/send_cq.cuh>
#include <gpunetio_verbs_open/mlx5/wqes.cuh>

namespace gpunetio::mlx5 {

// `Test` is the queue's own, for a Ticket. `Members` is Lanes or OneLane.
template <class Doorbell, class Test, class Members>
class Owner {
public:
    GPUNETIO_DEVICE Owner(Control control, Members lanes, const gpunetio_mlx5_constants& constants, Ring& ring, SendCq cq,
                          Test test)
        : constants_(constants), placement_(placement_of(constants)), ring_(ring), cq_(cq), lanes_(lanes), test_(test) {
        uint64_t first = 0;
        if (lanes.is_leader()) first = ring.take_over(control, Doorbell{&constants});
        next_ = rung_ = room_ = lanes.from_leader(first);
        when_done_ = cq.cursor();
    }

    // False if the queue failed before its ring could be taken over.
    GPUNETIO_DEVICE explicit operator bool() const { return next_ != Ring::kNotTaken; }

    GPUNETIO_DEVICE void hand_back() {
        ring();
        if (lanes_.is_leader()) ring_.hand_back(next_);
        lanes_.sync();  // no lane posts in the usual way before that
    }

    GPUNETIO_DEVICE Ticket put(Control control, rdma::Target dst, Local src, uint64_t bytes, Post when) {
        return transfer(control, GPUNETIO_MLX5_WRITE, dst, src, bytes, when);
    }
    GPUNETIO_DEVICE Ticket get(Control control, Local dst, rdma::Target src, uint64_t bytes, Post when) {
        return transfer(control, GPUNETIO_MLX5_READ, src, dst, bytes, when);
    }
    GPUNETIO_DEVICE Ticket signal(Control control, rdma::Target word, uint64_t add, Post when) {
        return post(control, signal_wqe(constants_, word.address, word.key, add), when, false);
    }
    GPUNETIO_DEVICE Ticket put_value(Control control, rdma::Target dst, uint64_t bits, uint32_t bytes, Post when) {
        return post(control, inline_write_wqe(dst.address, dst.key, bits, bytes), when, false);
    }

    GPUNETIO_DEVICE Ticket last() const { return {next_}; }

    // A short cut for a wait for the latest post. Where the queue was idle at the start, its CQE's place is known.
    GPUNETIO_DEVICE bool ends_soon(Ticket ticket) {
        return next_ - ticket.value < lanes_.count() && when_done_.wqes() == uint32_t(next_) && has_posted_ &&
               cq_.reap_all(ring_, when_done_, next_);
    }

    GPUNETIO_DEVICE void ring() {
        if (rung_ == next_) return;
        lanes_.sync();  // the leader's fences must cover every lane's WQE and source
        if (lanes_.is_leader()) {
            Doorbell{&constants_, PostFacts::of_owner(placement_, uint32_t(next_), next_ - rung_ == 1)}.ring(uint32_t(next_));
            ring_.publish_as_owner(next_);
        }
        lanes_.sync();  // keeps the lanes together
        rung_ = next_;
    }

private:
    // A lane that has finished posts empty transfers, until all have.
    GPUNETIO_DEVICE Ticket transfer(Control control, gpunetio_mlx5_opcode opcode, rdma::Target remote, Local local,
                                    uint64_t bytes, Post when) {
        const bool are_short = lanes_.all(!is_long(bytes));
        for (uint64_t done = 0;;) {
            const uint32_t part = first_part(constants_, bytes - done);
            const SendWqe wqe = transfer_wqe(opcode, remote.address + done, remote.key, local.address + done, local.key, part);
            const Ticket ticket = post(control, wqe, when, !are_short);
            done += part;
            if (are_short || ticket.was_refused() || lanes_.all(done == bytes)) return ticket;
        }
    }

    GPUNETIO_DEVICE Ticket post(Control control, const SendWqe& wqe, Post when, bool may_be_slow) {
        const uint64_t end = next_ + lanes_.count(), index = next_ + lanes_.rank();
        if (end > room_) {
            ring();
            const uint64_t room = lanes_.from_leader(lanes_.is_leader() ? ring_.room_until(control, end, test_) : 0);
            if (!room) return Ticket::refused();
            room_ = room;
        }
        // A host thread that executes the ring writes a CQE for every WQE, asked or not.
        const bool has_cqe_each = may_be_slow | (constants_.doorbell_kind == GPUNETIO_MLX5_DOORBELL_HOST);
        write_wqe(constants_, index, wqe, has_cqe_each | lanes_.is_leader());
        when_done_ = when_done_.after(lanes_.count(), has_cqe_each ? lanes_.count() : 1);
        next_ = end, has_posted_ = true;
        if (when != Post::defer) ring();
        return {index + 1};
    }

    const gpunetio_mlx5_constants constants_;
    const uint32_t placement_;
    Ring& ring_;
    const SendCq cq_;
    const Members lanes_;
    const Test test_;
    uint64_t next_, rung_, room_;
    Cursor when_done_;  // it lags if WQEs were under way at the start
    bool has_posted_ = false;
};

}  // namespace gpunetio::mlx5

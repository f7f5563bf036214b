// The rdma backend contract on an mlx5 QP, whoever executes its WQEs.
#pragma once

#include <gpunetio/rdma/backend.cuh>
#include <gpunetio_verbs_open/mlx5/doorbells.cuh>
#include <gpunetio_verbs_open/mlx5/owner.cuh>
#include <gpunetio_verbs_open/mlx5/send_cq.cuh>
#include <gpunetio_verbs_open/mlx5/wqes.cuh>
#include <gpunetio_verbs_open/soft/copier.cuh>

namespace gpunetio::mlx5 {

using rdma::Local;
using rdma::Receipt;
using rdma::Target;

// `Doorbell` rings the send queue, and is made as SendDoorbell is.
template <class Doorbell>
class QueuePair {
public:
    GPUNETIO_DEVICE Ticket put(Control control, Target dst, Local src, uint64_t bytes, Post when) {
        return transfer(control, GPUNETIO_MLX5_WRITE, dst, src, bytes, when);
    }

    GPUNETIO_DEVICE Ticket get(Control control, Local dst, Target src, uint64_t bytes, Post when) {
        return then_flush(control, transfer(control, GPUNETIO_MLX5_READ, src, dst, bytes, when), when);
    }

    // A reliable connection executes in order, so the add needs no fence flag to follow earlier writes.
    GPUNETIO_DEVICE Ticket signal(Control control, Target word, uint64_t add, Post when) {
        return post(control, {signal_wqe(constants_, word.address, word.key, add)}, when);
    }

    GPUNETIO_DEVICE Ticket put_signal(Control control, Target dst, Local src, uint64_t bytes, Target word,
                                      uint64_t add, Post when) {
        // One WQE takes the tail; all before it goes as a put of its own.
        uint64_t head = bytes - first_part(constants_, bytes);
        if (head && put(control, dst, src, head, Post::defer).was_refused()) return Ticket::refused();
        SendWqe data = transfer_wqe(GPUNETIO_MLX5_WRITE, dst.address + head, dst.key, src.address + head, src.key,
                                        bytes - head);
        return post(control, {data, signal_wqe(constants_, word.address, word.key, add)}, when, is_long(bytes - head));
    }

    GPUNETIO_DEVICE Ticket put_value(Control control, Target dst, uint64_t bits, uint32_t bytes, Post when) {
        return post(control, {inline_write_wqe(dst.address, dst.key, bits, bytes)}, when);
    }

    GPUNETIO_DEVICE Ticket fetch_add(Control control, Local old, Target word, uint64_t add, Post when) {
        SendWqe wqe = atomic_wqe(GPUNETIO_MLX5_FETCH_ADD, word.address, word.key, add, 0, old.address, old.key);
        return then_flush(control, post(control, {wqe}, when), when);
    }

    GPUNETIO_DEVICE Ticket compare_swap(Control control, Local old, Target word, uint64_t expected, uint64_t desired,
                                        Post when) {
        SendWqe wqe =
            atomic_wqe(GPUNETIO_MLX5_COMPARE_SWAP, word.address, word.key, desired, expected, old.address, old.key);
        return then_flush(control, post(control, {wqe}, when), when);
    }

    GPUNETIO_DEVICE Ticket send(Control control, Local src, uint64_t bytes, Post when) {
        return post(control, {message_wqe(src.address, src.key, bytes)}, when, true);
    }

    GPUNETIO_DEVICE Status acquire_incoming(Control control) {
        Ticket flush = then_flush(control, Ticket{}, Post::now);
        if (!flush.value) return Status::ok;
        return flush.was_refused() ? control.status() : control.wait_until([&] { return test(control, flush); });
    }

    GPUNETIO_DEVICE Ticket last(Control control) {
        const Ticket last = sends_.last();
        return sends_.refuse_if_owned(control, last.value) ? Ticket{} : last;
    }

    // A wait for a signal may have to post a flush, from any thread.
    GPUNETIO_DEVICE bool can_be_owned() const { return !constants_.flush; }

    template <class Members>
    GPUNETIO_DEVICE auto own(Control control, Members lanes) {
        return Owner<Doorbell, HasCompleted, Members>(control, lanes, constants_, sends_, send_cq(), {this, control});
    }

    GPUNETIO_DEVICE uint64_t progress() const { return sends_.completed(); }

    GPUNETIO_DEVICE void ring(Control) { sends_.ring(Doorbell{&constants_}); }

    GPUNETIO_DEVICE bool test(Control control, Ticket ticket) { return reap(control, ticket, 1); }

    GPUNETIO_DEVICE bool test_in_wait(Control control, Ticket ticket, Timeout timeout) {
        return reap(control, ticket, timeout.is_explicit ? 1 : platform::kSpinLooks);
    }

    // Lends the thread to soft's copies of GPU memory, should they have stalled.
    GPUNETIO_DEVICE void assist(Control) { assist_.run_if_due(); }

    // A receive keeps its slot until its receipt has been read: the length is in that slot's CQE.
    GPUNETIO_DEVICE Receipt recv(Control control, Local dst, uint64_t capacity) {
        Claim claim = receives_.reserve(control, Post::now, [](Ticket) { return true; });
        uint32_t previous = uint32_t(claim.mine() + 1) - receives_.depth();
        auto has_room = [&] {
            ring(control);
            // Acquires the last owner's read of the CQE that our receive will replace.
            if (platform::load_acquire<platform::gpu>(claimed(claim.mine())) == previous) return true;
            assist(control);
            return false;
        };
        Status room = control.during(GPUNETIO_CALL_WAIT_RECEIVE_ROOM).wait_until(
            has_room, {}, [] { return Control::kLongestPauseNs; }, [&] { return receives_.completed(); });
        if (!claim.lanes.all(room == Status::ok)) return Receipt::refused();
        platform::store_words(platform::pointer<Segment>(constants_.receive.wqes) + receives_.slot(claim.mine()),
                              receive_wqe(dst.address, dst.key, capacity));
        receives_.publish(claim, receive_doorbell());
        return {claim.mine() + 1};
    }

    GPUNETIO_DEVICE bool test_receipt(Control control, Receipt receipt, uint64_t* bytes) {
        using namespace platform;
        uint64_t index = receipt.value - 1;
        Cq cqes(constants_.receive.cqes, receives_.depth(), GPUNETIO_MLX5_RESPONDER_SEND);
        uint32_t mine = uint32_t(receipt.value), previous = mine - receives_.depth();
        bool unread = load<gpu>(claimed(index)) == previous;
        if (unread && !cqes.reap(receives_, control, Ticket{receipt.value}, receive_doorbell())) return false;

        *bytes = cqes.length(index);
        fence<gpu>();  // the length is read before the slot is given up, or found to have been reused
        if (compare_exchange(claimed(index), previous, mine) == previous) return true;
        if (receives_.last().value <= index + receives_.depth() && cqes.probe(index) == Entry::done) return true;
        control.refuse(GPUNETIO_CAUSE_STALE_RECEIPT, receives_.depth());
        return false;
    }

private:
    GPUNETIO_DEVICE SendCq send_cq() { return {constants_.send.cqes, sends_.depth(), &send_cursor_}; }

    GPUNETIO_DEVICE bool reap(Control control, Ticket ticket, int looks) {
        return send_cq().reap(sends_, control, ticket, Doorbell{&constants_}, looks);
    }

    // On some platforms, a running kernel is sure to see what a NIC wrote to GPU memory only once the NIC has
    // also read some. So a fetch's ticket becomes that of such a read.
    GPUNETIO_DEVICE Ticket then_flush(Control control, Ticket fetch, Post when) {
        return constants_.flush && !fetch.was_refused() ? post_flush(control, when) : fetch;
    }

    GPUNETIO_OUTLINED Ticket post_flush(Control control, Post when) {
        return post(control, {dump_wqe(constants_.flush, constants_.flush_key)}, when);
    }

    // A named type, so that every verb shares one copy of the wait for room.
    struct HasCompleted {
        QueuePair* queue;
        Control control;

        GPUNETIO_DEVICE bool operator()(Ticket ticket) const {
            return queue->test(control, ticket) || (queue->assist(control), false);
        }
    };

    GPUNETIO_DEVICE RecordDoorbell receive_doorbell() const {
        return {platform::pointer<uint32_t>(constants_.receive.record)};
    }

    GPUNETIO_DEVICE uint32_t* claimed(uint64_t index) const {
        return platform::pointer<uint32_t>(constants_.claimed) + receives_.slot(index);
    }

    GPUNETIO_DEVICE Ticket transfer(Control control, gpunetio_mlx5_opcode opcode, Target remote, Local local,
                                    uint64_t bytes, Post when) {
        for (uint64_t done = 0;;) {
            uint32_t part = first_part(constants_, bytes - done);
            SendWqe wqe =
                transfer_wqe(opcode, remote.address + done, remote.key, local.address + done, local.key, part);
            Ticket ticket = post(control, {wqe}, when, is_long(part));
            done += part;
            if (done == bytes || ticket.was_refused()) return ticket;
        }
    }

    // Lanes that post together share the last one's CQE. One that `may_be_slow` posts apart, with its own, so that it holds
    // up no other's ticket: a long transfer, or a send, which waits for its receive.
    template <unsigned count>
    GPUNETIO_DEVICE Ticket post(Control control, const SendWqe (&wqes)[count], Post when, bool may_be_slow = false) {
        // Read before the reservation, so that they share its trip to memory.
        const gpunetio_mlx5_constants constants = constants_;
        const uint32_t placement = placement_of(constants);
        Claim claim = sends_.reserve<count>(control, when, HasCompleted{this, control}, may_be_slow);
        if (!claim) return Ticket::refused();

        const bool wants_cqe = may_be_slow | claim.lanes.is_leader();
#pragma unroll
        for (unsigned i = 0; i < count; ++i) write_wqe(constants, claim.mine() + i, wqes[i], wants_cqe && i == count - 1);
        const bool is_lone = claim.count == 1 && !claim.publish_state;
        sends_.publish(claim, Doorbell{&constants_, PostFacts::of(placement, claim.end(), is_lone)});
        return {claim.mine() + count};
    }

    // The same layout as gpunetio_mlx5_state, which Python fills.
    gpunetio_mlx5_constants constants_;
    soft::Assist assist_;
    alignas(128) Ring sends_;
    uint64_t send_cursor_;
    alignas(128) Ring receives_;
};

static_assert(sizeof(gpunetio_mlx5_state) == 256 + sizeof(Ring) &&
                  sizeof(gpunetio_mlx5_constants) + sizeof(soft::Assist) == 128,
              "QueuePair must match gpunetio_mlx5_state");

}  // namespace gpunetio::mlx5

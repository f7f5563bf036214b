// The eth contract on a raw packet send queue. Kernels ring the NIC themselves, except while the host thread holds a
// frame back for its time: until that has rung for all that it was handed, it gets the later frames too.
#pragma once

#include <gpunetio/eth/backend.cuh>
#include <gpunetio_eth/mlx5/wqes.cuh>
#include <gpunetio_verbs_open/mlx5/cqes.cuh>
#include <gpunetio_verbs_open/mlx5/doorbells.cuh>

namespace gpunetio::eth::connectx {

struct Sender {
    gpunetio_eth_mlx5_sender raw;

    GPUNETIO_DEVICE void write(uint64_t index, Outgoing frame) const {
        using namespace platform;
        uint64_t address = frame.address;
        if (frame.key == Outgoing::kUnregistered) {
            address = raw.slots + uint64_t(slot(index)) * raw.slot_bytes + frame.address % sizeof(Segment);  // so that both align alike
            copy(Bytes(pointer<uint8_t>(address), frame.bytes), frame.view());
        }
        if (!slot(index)) store<platform::system>(&tally()->lap, index);
        if (raw.nic_keeps_time) time_by_nic(index, frame.time);
        else if (frame.time != Outgoing::kUntimed) time_by_host(index, frame.time);
        if (frame.bytes) {
            uint32_t key = frame.key == Outgoing::kUnregistered ? raw.slots_key : uint32_t(frame.key);
            block(last_wqe(index)).send(frame.view(), address, key);
        } else {
            fetch_add(&tally()->skipped, 1);
            block(last_wqe(index)).nothing();
        }
    }

    GPUNETIO_DEVICE void ring(uint32_t end) const {
        uint64_t held = platform::load<platform::gpu>(&tally()->held);
        if (!raw.doorbell || (held && !take_back(held))) return hand_over(held + int32_t(end - uint32_t(held)));
        mlx5::RegisterDoorbell doorbell{platform::pointer<uint32_t>(raw.record), platform::pointer<uint64_t>(raw.doorbell),
                                        raw.number, raw.placement};
        doorbell.ring(end << raw.nic_keeps_time);
    }

    GPUNETIO_DEVICE Entry probe(uint64_t index) const { return cqes().probe(last_wqe(index)); }

    GPUNETIO_DEVICE uint32_t code(uint64_t failed, uint64_t oldest) const {
        return mlx5::Cq::first_code(cqes(), oldest << raw.nic_keeps_time, last_wqe(failed));
    }

private:
    GPUNETIO_DEVICE uint32_t slot(uint64_t index) const { return uint32_t(index) & (raw.depth - 1); }
    GPUNETIO_DEVICE uint32_t wqes() const { return raw.depth << raw.nic_keeps_time; }
    GPUNETIO_DEVICE uint64_t last_wqe(uint64_t index) const { return index << raw.nic_keeps_time | raw.nic_keeps_time; }
    GPUNETIO_DEVICE mlx5::Cq cqes() const { return {raw.cqes, wqes(), GPUNETIO_MLX5_REQUESTER}; }
    GPUNETIO_DEVICE gpunetio_eth_mlx5_tally* tally() const { return platform::pointer<gpunetio_eth_mlx5_tally>(raw.tally); }
    GPUNETIO_DEVICE gpunetio_eth_mlx5_handover* handover() const { return platform::pointer<gpunetio_eth_mlx5_handover>(raw.handover); }
    GPUNETIO_DEVICE uint64_t* time_of(uint64_t index) const { return platform::pointer<uint64_t>(raw.times) + slot(index); }

    GPUNETIO_DEVICE Block block(uint64_t wqe) const {
        return {platform::pointer<Segment>(raw.wqes) + 4 * (uint32_t(wqe) & (wqes() - 1)), wqe, raw.number};
    }

    // The host thread clears the word again as it rings.
    GPUNETIO_DEVICE void time_by_host(uint64_t index, uint64_t ns) const {
        platform::store<platform::system>(time_of(index), ns + 1);
        platform::raise_to(&tally()->held, index + 1);
    }

    // The slot's last frame is judged here, before its CQE is overwritten. The host judges the newest lap.
    GPUNETIO_DEVICE void time_by_nic(uint64_t index, uint64_t ns) const {
        using namespace platform;
        fence_acquire<platform::system>();  // that CQE, which another thread may have been the one to see
        uint64_t limit = load<gpu>(time_of(index)), latest = ns + GPUNETIO_ETH_MLX5_NIC_PRECISION_NS;
        store<platform::system>(time_of(index), ns == Outgoing::kUntimed ? 0 : real_time(latest < ns ? ns : latest));
        if (limit && cqes().stamp(last_wqe(index)) > limit) {
            fence<platform::system>();  // the host must not find it both in the count and in its slot
            fetch_add(&tally()->late, 1);
        }
        if (ns == Outgoing::kUntimed) return block(2 * index).nothing();
        if (raw.wait_condition == GPUNETIO_ETH_MLX5_WAIT_CYCLIC) {
            // The NIC must see only near times: a past one needs no wait, and the host thread holds back a far one.
            if (ns < load<platform::system>(&pointer<gpunetio_eth_clock>(raw.clock)->now)) return block(2 * index).nothing();
            raise_to(&tally()->held, index + 1);
        }
        block(2 * index).wait_until(ns, raw.wait_condition);
    }

    // Whether the host thread has finished. The doorbell's first fence puts our stores after its last.
    GPUNETIO_DEVICE bool take_back(uint64_t held) const {
        if (platform::load<platform::system>(&handover()->rung) < held) return false;
        platform::compare_exchange(&tally()->held, held, uint64_t(0));  // fails only for a frame that is not yet published
        return true;
    }

    GPUNETIO_DEVICE void hand_over(uint64_t end) const {
        platform::raise_to(&tally()->held, end);
        platform::fence<platform::system>();  // the WQEs and their times, which the host reads once it sees `end`
        platform::store<platform::system>(&handover()->handed, end);
        platform::fence<platform::gpu>();  // the next ringer finds `held`, and its larger value lands after this one
    }
};

}  // namespace gpunetio::eth::connectx

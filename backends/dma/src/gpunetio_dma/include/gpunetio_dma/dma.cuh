// The dma family's queue. The posting threads carry out a copy at once (sm), or leave a job in a ring for the host.
#pragma once

#include <gpunetio/copy.cuh>
#include <gpunetio/dma/backend.cuh>
#include <gpunetio/ring.cuh>
#include <gpunetio_dma/keys.cuh>

namespace gpunetio::dma::local {

struct Queue {
    Ring jobs;
    HostDoorbell doorbell;
    gpunetio_dma_job* slots;    // in host memory
    const uint64_t* completed;  // a count of jobs, in the executor's memory, which the copies' own stream raises
    uint64_t engine;

    GPUNETIO_DEVICE Ticket copy(Control control, Local dst, Local src, uint64_t bytes, Post when) {
        if (suits_host(dst, src, bytes, [] { return Lanes::present().count(); }))
            return leave(control, job(GPUNETIO_DMA_MOVE, dst, src, bytes), when);
        const Ticket earlier = jobs.last();
        const bool copied = may_copy(control, dst, src) && copy_among_lanes(control, {dst.address, src.address, bytes});
        return copied && landed(dst) ? earlier : Ticket::refused();
    }

    GPUNETIO_DEVICE Ticket copy_together(Control control, Group group, Local dst, Local src, uint64_t bytes, Post when) {
        const Share share = group.share();
        if (suits_host(dst, src, bytes, [=] { return share.members; }))
            return {group.led([&] { return leave(control, job(GPUNETIO_DMA_MOVE, dst, src, bytes), when).value; })};
        const Ticket earlier = jobs.last();
        const bool copied = may_copy(control, dst, src) && copy_share(control, {dst.address, src.address, bytes}, share);
        return group.all(copied && landed(dst)) ? earlier : Ticket::refused();
    }

    GPUNETIO_DEVICE Ticket read(Control control, Local dst, Place src, uint64_t bytes, Post when) {
        return leave(control, job(GPUNETIO_DMA_READ, dst, {src.offset, src.key}, bytes), when);
    }

    GPUNETIO_DEVICE Ticket write(Control control, Place dst, Local src, uint64_t bytes, Post when) {
        return leave(control, job(GPUNETIO_DMA_WRITE, {dst.offset, dst.key}, src, bytes), when);
    }

    GPUNETIO_DEVICE Ticket last(Control) { return jobs.last(); }

    // The host reports a failure itself, and completes nothing after it.
    GPUNETIO_DEVICE bool test(Control, Ticket ticket) {
        auto probe = [count = completed](uint64_t index) {
            return index < platform::load<platform::system>(count) ? Entry::done : Entry::pending;
        };
        return jobs.reap(ticket, doorbell, probe, [](uint64_t, uint64_t) {});
    }

#ifndef GPUNETIO_CPU  // where spinning would take a core from the host's own threads
    static GPUNETIO_DEVICE unsigned longest_pause() { return 2000; }
#endif

private:
    static GPUNETIO_DEVICE gpunetio_dma_job job(gpunetio_dma_verb verb, Local dst, Local src, uint64_t bytes) {
        return {dst.address, dst.key, src.address, src.key, bytes, uint64_t(verb)};
    }

    // The host takes some 8 us to start, and then outruns any few threads on the bus. Between GPUs it is no help:
    // a direct copy would wait for the multiprocessors that the waiting kernel holds, so it goes by way of the host.
    template <class Members>
    GPUNETIO_DEVICE bool suits_host(Local dst, Local src, uint64_t bytes, Members members) const {
        constexpr uint64_t kLeastBytes = 8 << 10, kLeastForEachMember = 2 << 10;
        if (engine != GPUNETIO_DMA_AUTO) return engine == GPUNETIO_DMA_COPY;
        const uint64_t places = dst.key | src.key;
        if (places & GPUNETIO_DMA_UNMAPPED) return true;
        return keys::in_host(places) && bytes >= kLeastBytes && bytes >= kLeastForEachMember * members();
    }

    // The host makes the same checks of a job.
    static GPUNETIO_DEVICE bool may_copy(Control control, Local dst, Local src) {
        const keys::Look target(dst.key), source(src.key);
        if ((dst.key | src.key) & GPUNETIO_DMA_UNMAPPED) return keys::refuse(control, GPUNETIO_DMA_NO_PEER_ACCESS);
        if (!source.is_open() || !target.is_open()) return keys::refuse(control, GPUNETIO_DMA_LOCAL_CLOSED);
        return target.allows(GPUNETIO_DMA_LOCAL_WRITE) || keys::refuse(control, GPUNETIO_DMA_LOCAL_READ_ONLY);
    }

    // The host or a peer GPU may read the target as soon as it hears that the ticket is complete.
    static GPUNETIO_DEVICE bool landed(Local dst) {
        if (!keys::in_this_gpu(dst.key)) platform::fence<platform::system>();
        return true;
    }

    GPUNETIO_DEVICE Ticket leave(Control control, gpunetio_dma_job job, Post when) {
        Claim claim = jobs.reserve(control, when, [this, control](Ticket oldest) { return test(control, oldest); });
        if (!claim) return Ticket::refused();
        auto* slot = reinterpret_cast<platform::Words4*>(slots + jobs.slot(claim.mine()));
        auto pair = [](uint64_t low, uint64_t high) {
            return platform::Words4{{uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)}};
        };
        platform::store_words(slot, pair(job.dst, job.dst_key));
        platform::store_words(slot + 1, pair(job.src, job.src_key));
        platform::store_words(slot + 2, pair(job.bytes, job.verb));
        jobs.publish(claim, doorbell);
        return {claim.mine() + 1};
    }
};

}  // namespace gpunetio::dma::local

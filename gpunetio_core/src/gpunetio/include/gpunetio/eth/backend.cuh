// The device half of the eth backend contract, version 1. The core keeps the rings' counters, and does all
// sharing between threads and all waiting. A backend's header defines a struct with two member types, each
// the state of one queue, in the executor's memory. None of their calls may block, or change that state.
//
//   Receiver  Arrivals poll(uint64_t known);   `known` packets have been reported; relaxed loads will do
//             Frame frame(uint64_t index);     called after an acquire; stays valid until released
//             void release(uint32_t end);      packets before `end` may be overwritten; orders as a doorbell's ring()
//
//   Sender    void write(uint64_t index, Outgoing);
//             void ring(uint32_t end);         see gpunetio/doorbell.cuh
//             Entry probe(uint64_t index);     a relaxed load; entries complete in order
//             uint32_t code(uint64_t failed, uint64_t oldest);   why entry `failed`, or one from `oldest` on, failed
#pragma once

#include <gpunetio/core/dispatch.cuh>
#include <gpunetio/eth/abi.h>
#include <gpunetio/eth/bytes.cuh>
#include <gpunetio/ring.cuh>

namespace gpunetio::eth {

struct Arrivals {
    uint64_t count;  // of all packets so far; never more than the queue's depth beyond those released
    bool ended;      // no more will come. The core polls once more, after an acquire, for the last count
    uint32_t code;   // nonzero if it ended badly: the queue fails with this once every packet has been taken
};

struct Frame {
    uint64_t address;
    uint32_t bytes;
    uint32_t wire_bytes;  // more than `bytes` if only the start was captured
    uint64_t time;
};

struct Outgoing {
    static constexpr uint64_t kUntimed = ~uint64_t(0), kUnregistered = ~uint64_t(0);

    uint64_t address;
    uint64_t key;    // its buffer's. With kUnregistered, `write` must copy the bytes before it returns
    uint32_t bytes;  // 0 sends nothing, and completes in its turn
    uint32_t wire_bytes;
    uint64_t time;

    GPUNETIO_DEVICE Bytes view() const { return {platform::pointer<uint8_t>(address), bytes}; }
};

namespace detail {

using gpunetio::detail::List;

GPUNETIO_DETECT(poll)
GPUNETIO_DETECT(frame)
GPUNETIO_DETECT(release)
GPUNETIO_DETECT(write)
GPUNETIO_DETECT(ring)
GPUNETIO_DETECT(probe)
GPUNETIO_DETECT(code)

// One line of the list that the core generates for each compile.
template <uint32_t tag_, class Backend>
struct Listed {
    static constexpr uint32_t tag = tag_;
    using Type = Backend;
    using Receiver = typename Backend::Receiver;
    using Sender = typename Backend::Sender;

    static_assert(has_poll<Receiver>::value && has_frame<Receiver>::value && has_release<Receiver>::value,
                  "An eth backend's Receiver needs poll(uint64_t), frame(uint64_t) and release(uint32_t).");
    static_assert(has_write<Sender>::value && has_ring<Sender>::value && has_probe<Sender>::value && has_code<Sender>::value,
                  "An eth backend's Sender needs write(uint64_t, Outgoing), ring(uint32_t), probe(uint64_t) and "
                  "code(uint64_t, uint64_t).");
};

// Calls `visit` with a queue's state as a Half<Backend>, which is an Inbox or an Outbox.
template <template <class> class Half, class Backends, class Visit>
GPUNETIO_DEVICE void visit_queue(gpunetio_queue queue, gpunetio_call call, Visit visit) {
    if (!queue.state) return;
    Control control(platform::pointer<gpunetio_state>(queue.state), call, queue.stamp);
    auto as_half = [&](auto* backend) {
        visit(reinterpret_cast<Half<typename gpunetio::detail::Pointee<decltype(backend)>::Type>*>(backend), control);
    };
    if (!Backends::dispatch(queue.tag, queue.state + GPUNETIO_STATE_BYTES, as_half)) {
        control.refuse(GPUNETIO_CAUSE_UNKNOWN_BACKEND, GPUNETIO_ABI_VERSION);
        gpunetio::detail::fail_launch(queue);
    }
}

}  // namespace detail
}  // namespace gpunetio::eth

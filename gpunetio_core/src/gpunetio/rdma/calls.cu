// The kernels behind an rdma queue's calls from Python. Each ends only when its ticket is complete.
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

// This block's bytes, of `bytes` that are divided into parts of `part`.
GPUNETIO_DEVICE size_t own_bytes(size_t bytes, size_t part) {
    const size_t left = bytes - blockIdx.x * part;
    return left < part ? left : part;
}

GPUNETIO_DEVICE void complete(rdma::Queue q, Ticket ticket) {
    if (threadIdx.x == 0) q.wait(ticket);
}

extern "C" __global__ void put(rdma::Queue q, rdma::Remote dst, size_t dst_at, Buffer src, size_t src_at, size_t bytes,
                               size_t part) {
    const size_t at = blockIdx.x * part;
    complete(q, q.put(Scope::block, dst + dst_at + at, src + src_at + at, own_bytes(bytes, part)));
}

extern "C" __global__ void put_signal(rdma::Queue q, rdma::Remote dst, size_t dst_at, Buffer src, size_t src_at,
                                      size_t bytes, rdma::RemoteSignal signals, size_t index, uint64_t add) {
    complete(q, q.put_signal(Scope::block, dst + dst_at, src + src_at, bytes, signals[index], add));
}

extern "C" __global__ void get(rdma::Queue q, Buffer dst, size_t dst_at, rdma::Remote src, size_t src_at, size_t bytes,
                               size_t part) {
    const size_t at = blockIdx.x * part;
    complete(q, q.get(Scope::block, dst + dst_at + at, src + src_at + at, own_bytes(bytes, part)));
}

extern "C" __global__ void raise_signal(rdma::Queue q, rdma::RemoteSignal signals, size_t index, uint64_t add) {
    q.wait(q.signal(signals[index], add));
}

extern "C" __global__ void send_message(rdma::Queue q, Buffer src, size_t at, size_t bytes) {
    q.wait(q.send(src + at, bytes));
}

// Leaves the message's length and 1 more, or 0 if none came.
extern "C" __global__ void receive_message(rdma::Queue q, Buffer dst, size_t at, size_t capacity, uint64_t note) {
    const rdma::Received received = q.wait(q.recv(dst + at, capacity));
    const uint64_t result = received.status == Status::ok ? received.bytes + 1 : 0;
    platform::store<platform::system>(platform::pointer<uint64_t>(note), result);
}

// A wait that failed, as rdma/holds.py reads it.
struct Miss {
    uint64_t status, index, at_least;
    uint64_t cuts_short;  // the configured deadline has passed, so a series of waits takes only one

    GPUNETIO_DEVICE void record(Status failed, uint64_t signal, uint64_t value) {
        index = signal, at_least = value;
        platform::fence<platform::system>();  // the host reads those once it sees the status
        platform::store<platform::system>(&status, uint64_t(failed));
    }
};

// With `awaited`, it waits for one more than the last such wait did. Explicit timeouts leave the queue working.
extern "C" __global__ void hold(rdma::Queue q, Signal signals, size_t index, uint64_t at_least, uint64_t awaited,
                                uint64_t timeout_ns, bool is_configured, uint64_t own_note, uint64_t device_note) {
    using namespace platform;
    constexpr uint64_t kStepNs = 2000000;  // between looks at the device's note, which is a trip to the host
    Miss* const unraised = pointer<Miss>(device_note);
    if (awaited) at_least = fetch_add(pointer<uint64_t>(awaited) + index, 1) + 1;

    Status status;
    const uint64_t start = now_ns();
    for (uint64_t waited = 0;;) {
        const uint64_t left = timeout_ns - waited;
        status = q.wait_signal(signals[index], at_least, Timeout::ns(left < kStepNs ? left : kStepNs));
        if (status == Status::ok) return;
        const uint64_t now = now_ns();
        waited = now > start ? now - start : waited + kStepNs;  // the clock may have been set back
        if (status != Status::timeout || waited >= timeout_ns) break;
        if (is_configured && load<platform::system>(&unraised->cuts_short)) break;
    }
    pointer<Miss>(own_note)->record(status, index, at_least);
    if (is_configured) store<platform::system>(&unraised->cuts_short, uint64_t(1));
    if (!load<platform::system>(&unraised->status)) unraised->record(status, index, at_least);
}

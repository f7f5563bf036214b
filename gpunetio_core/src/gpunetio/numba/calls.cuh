// What calls.py calls. Each handle comes by address, and each number and result is 64 bits wide.
#include <gpunetio/rdma.cuh>

namespace gpunetio::rdma {

#define GPUNETIO_EXPORT(name) extern "C" __device__ uint64_t gpunetio_numba_##name

// These change the caller's copy of the handle.
GPUNETIO_EXPORT(advance_Buffer)(Buffer& handle, uint64_t bytes) { return handle = handle + bytes, 0; }
GPUNETIO_EXPORT(advance_Remote)(Remote& handle, uint64_t bytes) { return handle = handle + bytes, 0; }
GPUNETIO_EXPORT(advance_Signal)(Signal& handle, uint64_t index) { return handle = handle[index], 0; }
GPUNETIO_EXPORT(advance_RemoteSignal)(RemoteSignal& handle, uint64_t index) { return handle = handle[index], 0; }

GPUNETIO_EXPORT(put)(const Queue& q, const Remote& dst, const Buffer& src, uint64_t bytes) {
    return q.put(dst, src, bytes).value;
}

GPUNETIO_EXPORT(put_signal)(const Queue& q, const Remote& dst, const Buffer& src, uint64_t bytes,
                            const RemoteSignal& signal, uint64_t add) {
    return q.put_signal(dst, src, bytes, signal, add).value;
}

GPUNETIO_EXPORT(signal)(const Queue& q, const RemoteSignal& signal, uint64_t add) { return q.signal(signal, add).value; }

GPUNETIO_EXPORT(wait)(const Queue& q, uint64_t ticket, uint64_t timeout_ns, uint64_t is_explicit) {
    return uint64_t(q.wait(Ticket{ticket}, Timeout{timeout_ns, is_explicit != 0}));
}

GPUNETIO_EXPORT(flush)(const Queue& q, uint64_t timeout_ns, uint64_t is_explicit) {
    return uint64_t(q.flush(Timeout{timeout_ns, is_explicit != 0}));
}

GPUNETIO_EXPORT(read_signal)(const Queue& q, const Signal& signal) { return q.read_signal(signal); }

GPUNETIO_EXPORT(wait_signal)(const Queue& q, const Signal& signal, uint64_t at_least, uint64_t timeout_ns,
                             uint64_t is_explicit) {
    return uint64_t(q.wait_signal(signal, at_least, Timeout{timeout_ns, is_explicit != 0}));
}

GPUNETIO_EXPORT(status)(const Queue& q) { return uint64_t(q.status()); }

}  // namespace gpunetio::rdma

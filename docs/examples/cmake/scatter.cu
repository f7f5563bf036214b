// A kernel that nvcc builds, and a C function through which any language can launch it.
#include <cstring>
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

constexpr unsigned kThreads = 256;

__global__ void scatter(rdma::Queue q, rdma::Remote dst, Buffer src, size_t chunk) {
    size_t at = chunk * (blockIdx.x * blockDim.x + threadIdx.x);
    if (at >= src.size()) return;
    size_t left = src.size() - at;
    q.wait(q.put(dst + at, src + at, left < chunk ? left : chunk));
}

// A handle's bytes are the kernel's argument as they stand.
template <class Handle>
static bool unpack(Handle& handle, const void* bytes, size_t size) {
    if (size == sizeof(Handle)) std::memcpy(&handle, bytes, size);
    return size == sizeof(Handle);
}

// Returns null once the kernel is queued, or else what went wrong.
extern "C" const char* launch_scatter(int gpu, cudaStream_t stream, const void* q_bytes, size_t q_size,
                                      const void* dst_bytes, size_t dst_size, const void* src_bytes, size_t src_size,
                                      size_t chunk, size_t chunks) {
    rdma::Queue q;
    rdma::Remote dst;
    Buffer src;
    if (!unpack(q, q_bytes, q_size) || !unpack(dst, dst_bytes, dst_size) || !unpack(src, src_bytes, src_size))
        return "A handle has the wrong size. Check the arguments' order, and build again after upgrading gpunetio.";
    if (cudaError_t error = cudaSetDevice(gpu)) return cudaGetErrorString(error);
    scatter<<<(chunks + kThreads - 1) / kThreads, kThreads, 0, stream>>>(q, dst, src, chunk);
    cudaError_t error = cudaGetLastError();
    return error ? cudaGetErrorString(error) : nullptr;
}

#include <gpunetio/rdma.cuh>
using namespace gpunetio;

// Each thread puts its share of the chunks, then waits for the last of them.
extern "C" __global__ void carry(rdma::Queue q, rdma::Remote dst, Buffer src, size_t bytes, size_t chunk) {
    Ticket last;
    size_t stride = chunk * gridDim.x * blockDim.x;
    for (size_t at = chunk * (blockIdx.x * blockDim.x + threadIdx.x); at < bytes; at += stride)
        last = q.put(dst + at, src + at, bytes - at < chunk ? bytes - at : chunk);
    q.wait(last);
}

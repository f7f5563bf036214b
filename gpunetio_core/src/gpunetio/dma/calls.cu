// The kernels behind a dma queue's calls from Python. Each ends only when its ticket is complete.
#include <gpunetio/dma.cuh>
using namespace gpunetio;

// Each block copies one part.
extern "C" __global__ void copy_parts(dma::Queue q, Buffer dst, size_t dst_at, Buffer src, size_t src_at, size_t bytes,
                                      size_t part) {
    const size_t at = blockIdx.x * part, left = bytes - at;
    const Ticket ticket = q.copy(Scope::block, dst + dst_at + at, src + src_at + at, left < part ? left : part);
    if (threadIdx.x == 0) q.wait(ticket);
}

extern "C" __global__ void read_file(dma::Queue q, Buffer dst, size_t at, dma::File file, uint64_t offset, size_t bytes) {
    q.wait(q.read(dst + at, file, offset, bytes));
}

extern "C" __global__ void write_file(dma::Queue q, dma::File file, uint64_t offset, Buffer src, size_t at, size_t bytes) {
    q.wait(q.write(file, offset, src + at, bytes));
}

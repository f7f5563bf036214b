#include <gpunetio/rdma.cuh>

using namespace gpunetio;

// Launched as one block. Its threads share `count` posts, each from page from[i] to page to[i].
extern "C" __global__ void move_pages(rdma::Queue q, rdma::Remote theirs, Buffer mine, bool gets, const uint64_t* from,
                                      const uint64_t* to, unsigned count, size_t bytes, uint64_t* nanoseconds) {
    const uint64_t start = platform::now_ns();
    __syncthreads();
    for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
        if (gets) q.get(mine + to[i] * bytes, theirs + from[i] * bytes, bytes, Post::defer);
        else q.put(theirs + to[i] * bytes, mine + from[i] * bytes, bytes, Post::defer);
    }
    __syncthreads();
    if (threadIdx.x == 0 && q.flush() == Status::ok) *nanoseconds = platform::now_ns() - start;
}

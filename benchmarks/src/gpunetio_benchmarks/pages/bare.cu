// The least that moves pages over p2p. It trusts its lists, takes one array, and gives no notice.
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

extern "C" __global__ void move(rdma::Queue q, Buffer near, rdma::Remote far, bool is_put, const int* lists, int count,
                                size_t bytes) {
    for (int i = (blockIdx.x * blockDim.x + threadIdx.x) / 32; i < count; i += gridDim.x * blockDim.x / 32) {
        const size_t dst = lists[i] * bytes, src = lists[count + i] * bytes;
        if (is_put) q.put(Scope::warp, far + dst, near + src, bytes);
        else q.get(Scope::warp, near + dst, far + src, bytes);
    }
    q.flush();
}

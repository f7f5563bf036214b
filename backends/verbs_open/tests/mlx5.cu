// The kernels of test_mlx5_format.py.
#include "ends.cu"

// The vectors' local memory, which nothing here reads.
__device__ Buffer pretend(Buffer buffer) {
    buffer.raw.base = LOCAL_ADDRESS;
    buffer.raw.keys[0] = LOCAL_KEY;
    return buffer;
}

// Thread i posts message i, or a receive if `verb` is negative. Nothing waits.
extern "C" __global__ void post_only(rdma::Queue q, Buffer mine, rdma::Remote theirs, rdma::RemoteSignal tell, int verb,
                                     size_t bytes) {
    size_t at = threadIdx.x * bytes;
    if (verb < 0) q.recv(pretend(mine), bytes);
    else post_one(verb, q, pretend(mine) + at, theirs + at, tell, bytes);
}

// Reads `slot` as the completion of entry `index`, and leaves {0 pending, 1 done, 2 failed}, its length and its code.
extern "C" __global__ void read_completion(Buffer slot, uint64_t index, uint32_t depth, bool receives, Buffer results) {
    uint64_t ring = reinterpret_cast<uint64_t>(slot.ptr<char>()) - index % depth * 64;
    mlx5::Cq completions(ring, depth, receives ? GPUNETIO_MLX5_RESPONDER_SEND : GPUNETIO_MLX5_REQUESTER);
    Entry entry = completions.probe(index);
    uint64_t* result = results.ptr<uint64_t>();
    result[0] = entry == Entry::pending ? 0 : entry == Entry::done ? 1 : 2;
    result[1] = completions.length(index);
    result[2] = completions.code(index);
}

// How many of the tickets after `start`, up to `end`, are done well. One look may read only some of the CQEs.
extern "C" __global__ void count_done(rdma::Queue q, uint64_t start, uint64_t end, uint64_t* count) {
    for (uint64_t look = start; look < end; ++look) q.test(Ticket{end});
    *count = 0;
    for (uint64_t ticket = start + 1; ticket <= end; ++ticket) *count += q.wait(Ticket{ticket}, Timeout::ns(0)) == Status::ok;
}

// Posts through exclusively().
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

constexpr size_t kMessage = 16;

// Each thread moves `rounds` messages of its own: the first and last by the queue itself, and those between in turn by
// each of an owner's calls. Every call that signals adds 1 to signal 1.
extern "C" __global__ void move(rdma::Queue q, rdma::Remote remote, Buffer local, rdma::RemoteSignal signals, unsigned rounds,
                                bool fetches, uint8_t* statuses) {
    auto at = [&](unsigned round) { return (size_t(round) * blockDim.x + threadIdx.x) * kMessage; };
    auto shared = [&](unsigned round, Post when) {
        return fetches ? q.get(local + at(round), remote + at(round), kMessage, when)
                       : q.put(remote + at(round), local + at(round), kMessage, when);
    };
    Status status = Status::ok;
    shared(0, Post::defer);
    q.exclusively_by_warp([&](auto& own) {
        for (unsigned round = 1; round + 1 < rounds; ++round) {
            const rdma::Remote there = remote + at(round);
            const Buffer here = local + at(round);
            const Post when = round % 7 < 3 ? Post::defer : Post::now;
            Ticket ticket;
            if (fetches) {
                ticket = own.get(here, there, kMessage, when);
            } else if (round % 3 == 0) {
                ticket = own.put(there, here, kMessage, when);
            } else if (round % 3 == 1) {
                ticket = own.put_signal(there, here, kMessage, signals[1], 1, when);
            } else {
#pragma unroll 1
                for (int word = 0; word < 2; ++word) own.put_value(there + 8 * word, here.ptr<uint64_t>()[word], when);
                ticket = own.signal(signals[1], 1, when);
            }
            if (round % 50 == 0 && status == Status::ok) status = own.wait(ticket);
            if (round % 90 == 0 && status == Status::ok) status = own.flush();
        }
    });
    shared(rounds - 1, Post::now);
    statuses[threadIdx.x] = uint8_t(status == Status::ok ? q.flush() : status) + 1;
}

// Each message is overwritten as soon as its wait ends. The first may still be under way as the owner starts.
extern "C" __global__ void one_by_one(rdma::Queue q, rdma::Remote remote, Buffer local, unsigned rounds, bool starts_idle) {
    const Ticket first = q.put(remote, local, kMessage);
    if (starts_idle) q.wait(first);
    q.exclusively([&](auto& own) {
        for (size_t at = kMessage; at < rounds * kMessage; at += kMessage)
            if (own.wait(own.put(remote + at, local + at, kMessage)) == Status::ok) local.ptr<uint8_t>()[at] ^= 0xff;
    });
}

// One lane's second put is out of bounds, and its third would be good.
extern "C" __global__ void overrun(rdma::Queue q, rdma::Remote remote, Buffer local, uint8_t* statuses) {
    q.exclusively_by_warp([&](auto& own) {
        const size_t at = threadIdx.x * kMessage;
        own.wait(own.put(remote + at, local + at, kMessage));
        __syncwarp();
        own.put(remote + (threadIdx.x == 5 ? remote.size() : at), local + at, kMessage);
        __syncwarp();
        own.put(remote + 1024 + at, local + at, kMessage);
        statuses[threadIdx.x] = uint8_t(own.flush()) + 1;
    });
}

// Breaks the promise, by a post (0), a flush (1) or a second owner (2).
extern "C" __global__ void intrude(rdma::Queue q, rdma::Remote remote, Buffer local, int how) {
    q.exclusively([&](auto& own) {
        own.put(remote, local, kMessage);
        if (how == 0) q.put(remote + kMessage, local + kMessage, kMessage);
        if (how == 1) q.flush();
        if (how == 2) q.exclusively([&](auto& other) { other.put(remote + kMessage, local + kMessage, kMessage); });
        own.flush();
    });
}

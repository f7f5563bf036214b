// The stand-in for a card that both sides of the posting benchmark post to: a block for each queue. It checks each WQE
// that is announced, and writes a CQE for those that ask. It moves no payload.
#pragma once

#include "posting.cuh"

namespace platform = gpunetio::platform;

class Card {
public:
    static constexpr unsigned kMostAtOnce = 1024;  // a card completes WQEs as it goes

    __device__ Card(QueueMemory queue, uint32_t depth, uint32_t number) : queue_(queue), depth_(depth), number_(number) {}

    // How many WQEs are new; 0 at the deadline. A card starts at the doorbell, which is slow to poll in host memory.
    __device__ uint16_t await(bool by_doorbell, uint64_t deadline) const {
        using namespace platform;
        uint16_t count;
        do {
            const uint32_t word = swap_bytes(load<platform::system>(pointer<uint32_t>(by_doorbell ? queue_.doorbell : queue_.record)));
            count = (by_doorbell ? word >> 8 : word) - wqes;
        } while (!count && (pause(0), now_ns() < deadline));
        if (is_alone()) fence_acquire<platform::system>();  // the WQEs that were released before that word
        return count;
    }

    // Whether the WQE that far ahead asks for a CQE.
    __device__ bool check(uint32_t ahead) {
        using namespace platform;
        const uint64_t index = wqes + ahead;
        const Words4 control = segment(index, 0), remote = segment(index, 1), data = segment(index, 2);
        faulty += swap_bytes(control.word[0]) != ((index & 0xffff) << 8 | GPUNETIO_MLX5_WRITE) ||
                  swap_bytes(control.word[1]) != (number_ << 8 | 3) || swap_bytes(data.word[0]) != kMessageBytes;
        addresses += uint64_t(swap_bytes(remote.word[0])) << 32 | swap_bytes(remote.word[1]);
        return swap_bytes(control.word[2]) & GPUNETIO_MLX5_WANT_CQE;
    }

    __device__ void complete(uint32_t wqes_ahead, uint32_t cqes_ahead) const {
        using namespace platform;
        const uint64_t wqe = wqes + wqes_ahead, cqe = cqes + cqes_ahead;
        const uint64_t tail = uint64_t(GPUNETIO_MLX5_WRITE) << 56 | uint64_t(number_) << 32 | (wqe & 0xffff) << 16 | bool(cqe & depth_);
        const uint64_t at = queue_.cqes + (cqe & (depth_ - 1)) * GPUNETIO_MLX5_CQE_BYTES + GPUNETIO_MLX5_CQE_TAIL;
        store<platform::system>(pointer<uint64_t>(at), swap_bytes(tail));
    }

    uint64_t wqes = 0, cqes = 0;
    unsigned long long faulty = 0, addresses = 0;

private:
    // Several share multiprocessors with the posting blocks, whose caches an acquire would empty. They read past them.
    __device__ static bool is_alone() { return gridDim.x == 1; }

    __device__ platform::Words4 segment(uint64_t index, unsigned place) const {
        using namespace platform;
        const uint64_t at = queue_.wqes + (index & (depth_ - 1)) * GPUNETIO_MLX5_WQE_BYTES + place * sizeof(Words4);
        if (is_alone()) return load_words(pointer<const Words4>(at));
        const Pair pair = load_pair(pointer<const uint64_t>(at));
        return {{uint32_t(pair.first), uint32_t(pair.first >> 32), uint32_t(pair.second), uint32_t(pair.second >> 32)}};
    }

    QueueMemory queue_;
    uint32_t depth_, number_;
};

// Blocks are whole warps, or one thread.
extern "C" __global__ void card(const QueueMemory* queues, uint32_t depth, uint32_t number, uint64_t total,
                                uint64_t timeout_ns, bool by_doorbell, Tally* tally) {
    using namespace platform;
    __shared__ uint32_t announced, asking[Card::kMostAtOnce / 32], before[Card::kMostAtOnce / 32 + 1];
    Card card(queues[blockIdx.x], depth, number);
    uint32_t backlog = 0;
    for (const uint64_t deadline = now_ns() + timeout_ns; card.wqes < total;) {
        if (threadIdx.x == 0) announced = backlog ? backlog : card.await(by_doorbell, deadline);
        __syncthreads();
        const uint32_t count = announced < Card::kMostAtOnce ? announced : Card::kMostAtOnce, words = (count + 31) / 32;
        if (!count || announced > depth) break;
        backlog = announced - count;
        for (uint32_t ahead = threadIdx.x; ahead < words * 32; ahead += blockDim.x) {
            const bool asks = ahead < count && card.check(ahead);
            const uint32_t bits = blockDim.x > 1 ? __ballot_sync(~0u, asks) : (ahead % 32 ? asking[ahead / 32] : 0) | asks << ahead % 32;
            if (threadIdx.x % 32 == 0) asking[ahead / 32] = bits;
        }
        __syncthreads();  // a CQE frees all earlier slots too, so every WQE is read before any is completed
        for (uint32_t word = threadIdx.x; word <= words; word += blockDim.x) {
            uint32_t sum = 0;
            for (uint32_t earlier = 0; earlier < word; ++earlier) sum += __popc(asking[earlier]);
            before[word] = sum;
        }
        __syncthreads();
        for (uint32_t ahead = threadIdx.x; ahead < count; ahead += blockDim.x) {
            const uint32_t bits = asking[ahead / 32], own = 1u << ahead % 32;
            if (bits & own) card.complete(ahead, before[ahead / 32] + __popc(bits & (own - 1)));
        }
        card.wqes += count, card.cqes += before[words];
    }
    if (threadIdx.x == 0) atomicMax(&tally->end, (unsigned long long)now_ns()), atomicAdd(&tally->completed, (unsigned long long)card.wqes);
    atomicAdd(&tally->faulty, card.faulty);
    atomicAdd(&tally->addresses, card.addresses);
}

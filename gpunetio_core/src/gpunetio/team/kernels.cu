// The kernels behind a team's Python calls.
#include <gpunetio/team.cuh>
using namespace gpunetio;
using namespace gpunetio::teams;

struct Rank : Team {
    __device__ Peers peers() const { return peers_; }
    __device__ Call call(uint64_t number) const { return Call(peers_, Crew::grid(), {}, number); }
};

// A Reduction whose type Python chooses.
struct AnyReduction {
    gpunetio_team_type chosen;
    size_t bytes;
    Reduce op;

    __device__ int type() const { return chosen; }
    __device__ size_t item_bytes() const { return bytes; }
    GPUNETIO_OUTLINED void operator()(const Operands& operands, uint64_t begin, uint64_t end, Share share) const {
        with<Float16, BFloat16, float, double, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>(
            operands, begin, end, share);
    }

    template <class... Types>
    GPUNETIO_DEVICE void with(const Operands& operands, uint64_t begin, uint64_t end, Share share) const {
        ((chosen == Number<Types>::kType ? reduce<Types>(op, operands, begin, end, share) : void()), ...);
    }
};

extern "C" __global__ void barrier(Team team) { team.barrier(); }

extern "C" __global__ void roll_call(Rank rank) { call_roll(rank.peers()); }

extern "C" __global__ void reduce_all(Rank rank, uint64_t number, Shared data, size_t count, gpunetio_team_type type,
                                      size_t item_bytes, Reduce op) {
    all_reduce(rank.call(number), data, count, AnyReduction{type, item_bytes, op});
}

extern "C" __global__ void gather_all(Rank rank, uint64_t number, Shared data, size_t bytes) {
    all_gather(rank.call(number), data, bytes);
}

extern "C" __global__ void send_from_root(Rank rank, uint64_t number, Shared data, size_t bytes, int root) {
    broadcast(rank.call(number), data, bytes, root);
}

extern "C" __global__ void exchange_rows(Rank rank, uint64_t number, Shared dst, Buffer src, size_t row_bytes,
                                         const void* sent, size_t sent_width, void* received, size_t received_width) {
    all_to_all(rank.call(number), dst, src, row_bytes, {sent, sent_width}, {received, received_width});
}

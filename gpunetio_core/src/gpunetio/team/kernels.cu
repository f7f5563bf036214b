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

// One kernel for all, since the assembler builds what they share once for each kernel. A kind ignores what it has no use for.
extern "C" __global__ void collective(Rank rank, uint64_t number, Kind kind, Shared data, size_t count, size_t item_bytes,
                                      gpunetio_team_type type, int choice, Buffer src, const void* sent, size_t sent_width,
                                      void* received, size_t received_width) {
    Call call = rank.call(number);
    if (kind == Kind::all_reduce) all_reduce(call, data, count, AnyReduction{type, item_bytes, Reduce(choice)});
    if (kind == Kind::all_gather) all_gather(call, data, count);
    if (kind == Kind::broadcast) broadcast(call, data, count, choice);
    if (kind == Kind::all_to_all) all_to_all(call, data, src, item_bytes, {sent, sent_width}, {received, received_width});
    call.end();
}

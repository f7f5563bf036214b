// How a block's warps divide rows among them, and the arithmetic on eight channels.
#pragma once

#include <gpunetio/floats.cuh>
#include <gpunetio/moe/call.cuh>

namespace gpunetio::moe {

using Vector = uint4;
constexpr unsigned kChannels = 8;  // of 16 bits, in a vector

#ifdef GPUNETIO_CPU
GPUNETIO_DEVICE unsigned lanes() { return least(blockDim.x, 32u); }
#else
GPUNETIO_DEVICE constexpr unsigned lanes() { return 32; }
#endif
GPUNETIO_DEVICE unsigned lane() { return threadIdx.x % lanes(); }

// A warp moves a piece of a row at a time, with this many loads under way in each lane.
constexpr unsigned kLoads = 4, kPiece = 32 * kLoads;

// Calls `act(row, piece)` in whole warps.
template <class Act>
GPUNETIO_DEVICE void each_piece(unsigned rows, unsigned pieces, Act act) {
    const unsigned warps = blockDim.x / lanes();
#pragma unroll 1
    for (unsigned unit = threadIdx.x / lanes(); unit < rows * pieces; unit += warps) act(unit / pieces, unit % pieces);
}

// One lane's part of a piece. What `streams` is used once, so it gives way in the cache to rows that ranks have yet to load.
struct Loaded {
    Vector vectors[kLoads];
    unsigned first, end;

    GPUNETIO_DEVICE static Loaded from(const Vector* row, unsigned first, unsigned end, bool streams) {
        Loaded loaded{{}, first, end};
#pragma unroll
        for (unsigned i = 0; i < kLoads; ++i)
            if (loaded.index(i) < end) loaded.vectors[i] = streams ? __ldcs(row + loaded.index(i)) : row[loaded.index(i)];
        return loaded;
    }

    GPUNETIO_DEVICE unsigned index(unsigned i) const { return first + i * lanes(); }
    GPUNETIO_DEVICE void store(Vector* row, bool streams = false) const {
#pragma unroll
        for (unsigned i = 0; i < kLoads; ++i) {
            if (index(i) >= end) continue;
            if (streams) __stcs(row + index(i), vectors[i]);
            else row[index(i)] = vectors[i];
        }
    }
};

// By a whole warp. A lane past the row's end gets zeros.
template <class Use>
GPUNETIO_DEVICE void load_piece(const Vector* row, unsigned vectors, unsigned piece, Use use, bool streams = false) {
    const unsigned end = least(vectors, (piece + 1) * kPiece);
#pragma unroll 1
    for (unsigned first = piece * kPiece; first < end; first += kLoads * lanes()) use(Loaded::from(row, first + lane(), end, streams));
}

// How many of `count` things each item takes, so that no item has over `most`, and the blocks have equally many items.
GPUNETIO_DEVICE unsigned even_share(unsigned count, unsigned most) {
    return count ? divide_up(count, gridDim.x * divide_up(count, most * gridDim.x)) : 1;
}

struct Floats {
    float values[kChannels];
};

template <class Half>
GPUNETIO_DEVICE Floats widen(Vector vector) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    Floats floats;
#pragma unroll
    for (unsigned i = 0; i < kChannels; ++i) {
        Half half;
        half.bits = uint16_t(words[i / 2] >> 16 * (i % 2));
        floats.values[i] = half;
    }
    return floats;
}

// The product and the sum are each rounded, as on a CPU.
template <class Half>
GPUNETIO_DEVICE void add_weighted(Floats& sum, Vector vector, float weight) {
    const Floats term = widen<Half>(vector);
#pragma unroll
    for (unsigned i = 0; i < kChannels; ++i) sum.values[i] = platform::add(sum.values[i], platform::multiply(term.values[i], weight));
}

template <class Half>
GPUNETIO_DEVICE Vector narrow(const Floats& floats) {
    const auto pair = [&](unsigned i) { return Half(floats.values[2 * i]).bits | uint32_t(Half(floats.values[2 * i + 1]).bits) << 16; };
    return {pair(0), pair(1), pair(2), pair(3)};
}

}  // namespace gpunetio::moe

// A job is cut into pieces. Each goes through up to three steps, in this order, and skips those it does not need:
// the stream fetches it from a GPU into a staging slot; a worker moves it; the stream delivers it.
#pragma once

#include <atomic>

#include "api.h"

namespace gpunetio::dma {

constexpr uint32_t failure_code(gpunetio_dma_failure failure, uint32_t detail = 0) { return failure | detail << 8; }

enum class Work : uint8_t { none, move, read, write, direct_read, direct_write };

struct Route {
    bool fetches;
    Work work;
    bool delivers;

    bool needs_slot() const { return fetches || (work != Work::none && delivers); }
};

enum class Stage : uint8_t { to_fetch, fetching, working, to_deliver, delivering, done };

struct Piece {
    uint64_t job;       // its index
    uint64_t dst, src;  // on a file's side, an offset
    uint64_t bytes;
    gpunetio_dma_region to, from;
    Route route;
    uint8_t* slot = nullptr;
    uint64_t mark = 0;  // the stream has done its step once it has passed this
    uint32_t code = 0;
    std::atomic<Stage> stage{Stage::to_fetch};  // a worker's store of to_deliver releases its bytes and `code`

    // Where the middle step reads, and where it writes.
    uint64_t work_src() const { return route.fetches ? uint64_t(slot) : src; }
    uint64_t work_dst() const { return route.delivers ? uint64_t(slot) : dst; }
};

}  // namespace gpunetio::dma

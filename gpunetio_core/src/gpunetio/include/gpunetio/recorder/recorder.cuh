// What the recorder's parts share: where it lies, and how a call is named.
#pragma once

#include <gpunetio/core/lanes.cuh>
#include <gpunetio/core/types.cuh>
#include <gpunetio/recorder/abi.h>

// The setting `recorder = false` makes it 0.
#ifndef GPUNETIO_RECORDER
#define GPUNETIO_RECORDER 1
#endif

namespace gpunetio::recorder {

constexpr bool kIsOn = GPUNETIO_RECORDER;

// `state` is a queue's or a team's.
GPUNETIO_DEVICE gpunetio_recorder* of(uint64_t state) { return platform::pointer<gpunetio_recorder>(state - GPUNETIO_RECORDER_BYTES); }
GPUNETIO_DEVICE gpunetio_recorder* of(const gpunetio_state* state) { return of(reinterpret_cast<uint64_t>(state)); }

GPUNETIO_DEVICE gpunetio_recorder_log& log_of(const gpunetio_recorder* recorder) { return *platform::pointer<gpunetio_recorder_log>(recorder->log); }

// As in a gpunetio_call_record.
struct About {
    Site site;
    uint64_t subject = 0, wanted = 0, seen = 0;
};

GPUNETIO_DEVICE uint32_t flat_block() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }

GPUNETIO_DEVICE uint64_t hash(uint64_t digest, uint64_t value) { return (digest ^ digest >> 32 ^ value) * 0x9e3779b97f4a7c15; }

}  // namespace gpunetio::recorder

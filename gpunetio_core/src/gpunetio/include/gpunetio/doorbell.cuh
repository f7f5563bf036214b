// A doorbell tells whoever drains a ring how far it is filled. It is any type with
//
//     void ring(uint32_t end) const;   // `end` is the index after the last entry, modulo 2^32
//
// ring() must first release the caller's earlier writes to the drainer. Before it returns, it must order
// every store that may not go backwards before the caller's later ones: another thread rings next.
// It may also have `ring_released(end)`, for entries that their producers have already released to the whole GPU.
#pragma once

#include <gpunetio/core/platform.cuh>

namespace gpunetio {

// A word in host memory that a host thread watches (gpunetio_drain in host.h).
struct HostDoorbell {
    uint32_t* word;

    GPUNETIO_DEVICE void ring(uint32_t end) const {
        platform::fence<platform::system>();  // the host reads the entries and their sources once it sees `end`
        platform::store<platform::system>(word, end);
        platform::fence<platform::gpu>();  // the next ringer's larger value must land after this one
    }
};

}  // namespace gpunetio

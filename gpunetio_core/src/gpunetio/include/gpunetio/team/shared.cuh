// Buffers and signals that every rank of a team has, with the same shape.
#pragma once

#include <gpunetio/rdma/remote.cuh>
#include <gpunetio/team/abi.h>

namespace gpunetio {

// From team.alloc or team.register. A rank that is out of range gives a handle that tests false.
struct Shared {
    static constexpr const char* kHandleName = "Shared";
    gpunetio_shared raw = {};

    GPUNETIO_DEVICE Buffer local() const { return {raw.own}; }
    GPUNETIO_DEVICE rdma::Remote on(int rank) const {
        rdma::Remote remote = rdma::detail::settled_remote(raw.remotes, rank) + raw.own.offset;
        if (raw.own.bytes < remote.raw.bytes) remote.raw.bytes = raw.own.bytes;  // a view ends where this rank's does
        return remote;
    }

    GPUNETIO_DEVICE Shared operator+(size_t bytes) const {
        Shared moved = *this;
        moved.raw.own = (local() + bytes).raw;
        return moved;
    }
    GPUNETIO_DEVICE size_t size() const { return local().size(); }
    GPUNETIO_DEVICE explicit operator bool() const { return bool(local()); }
};

// From team.signals.
struct SharedSignal {
    static constexpr const char* kHandleName = "SharedSignal";
    gpunetio_shared_signal raw = {};

    GPUNETIO_DEVICE Signal local() const { return {raw.own}; }
    GPUNETIO_DEVICE rdma::RemoteSignal on(int rank) const {
        return rdma::RemoteSignal{rdma::detail::settled_remote(raw.remotes, rank)}[raw.own.index];
    }

    GPUNETIO_DEVICE SharedSignal operator[](size_t index) const { return {{local()[index].raw, raw.remotes}}; }
    GPUNETIO_DEVICE size_t size() const { return local().size(); }
    GPUNETIO_DEVICE explicit operator bool() const { return bool(local()); }
};

}  // namespace gpunetio

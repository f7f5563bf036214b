// An assembler's kernels. They follow its `place`, and the macros PACKETS, PAYLOAD_BYTES and WINDOW.
#pragma once

#include <gpunetio/stream/assembling.cuh>

extern "C" __global__ void __launch_bounds__(gpunetio::stream::kThreads)
    gpunetio_assemble(gpunetio::eth::Receiver rx, gpunetio_stream_blocks blocks, uint32_t flags, uint64_t freed) {
    using Assembly = gpunetio::stream::Assembly<PACKETS, PAYLOAD_BYTES, WINDOW>;
    __shared__ Assembly::Shared shared;
    Assembly(shared, rx, blocks, flags).run(freed, [](gpunetio::eth::Packet packet) -> gpunetio::eth::Place { return place(packet); });
}

extern "C" __global__ void __launch_bounds__(gpunetio::stream::kThreads) gpunetio_copy_rest(gpunetio::eth::Receiver rx, uint64_t copies) {
    gpunetio::stream::Intake(rx, copies).copy_by_grid();
}

#include <gpunetio/core/platform.cuh>
using namespace gpunetio;

extern "C" __global__ void read_clock(uint64_t slot) { platform::store<platform::system>(platform::pointer<uint64_t>(slot), platform::now_ns()); }

// GPU memory, reached by the copy engines through pinned memory: such copies run beside a kernel that waits for them.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "card.hpp"

namespace card {

constexpr int MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, TYPE_DEVICE = 2, STREAM_NON_BLOCKING = 1,
              DEINITIALIZED = 4;  // from cuda.h
constexpr size_t STAGING_BYTES = 1 << 20;

// Kept for the life of the process, since freeing pinned memory waits for every kernel.
static void *libcuda, *cuda_context, *stream, *staging;

template <class... Arguments>
static int cuda(const char* name, Arguments... arguments) {
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(libcuda, name))(arguments...);
}

template <class... Arguments>
static void must(const char* name, Arguments... arguments) {
    int status = cuda(name, arguments...);
    if (!status || status == DEINITIALIZED) return;  // the engine may outlive main()
    fprintf(stderr, "ConnectX double: %s failed with CUDA error %d\n", name, status);
    abort();
}

bool is_gpu_memory(uint64_t address) {
    if (!libcuda) libcuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    unsigned type = 0;
    return libcuda && !cuda("cuPointerGetAttribute", &type, MEMORY_TYPE, address) && type == TYPE_DEVICE;
}

void prepare_gpu(uint64_t address) {
    if (cuda_context) return;
    int ordinal, device;
    void* popped;
    must("cuPointerGetAttribute", &ordinal, DEVICE_ORDINAL, address);
    must("cuDeviceGet", &device, ordinal);
    must("cuDevicePrimaryCtxRetain", &cuda_context, device);
    must("cuCtxPushCurrent_v2", cuda_context);
    must("cuStreamCreate", &stream, STREAM_NON_BLOCKING);
    must("cuMemHostAlloc", &staging, STAGING_BYTES, 0);
    must("cuCtxPopCurrent_v2", &popped);
}

// A command's thread copies too, and must keep its own context.
struct InContext {
    InContext() { must("cuCtxPushCurrent_v2", cuda_context); }
    ~InContext() {
        void* popped;
        must("cuCtxPopCurrent_v2", &popped);
    }
};

void copy_from_gpu(void* to, uint64_t from, size_t length) {
    InContext pushed;
    for (size_t done = 0; done < length; done += STAGING_BYTES) {
        size_t count = std::min(STAGING_BYTES, length - done);
        must("cuMemcpyDtoHAsync_v2", staging, from + done, count, stream);
        must("cuStreamSynchronize", stream);
        memcpy(static_cast<uint8_t*>(to) + done, staging, count);
    }
}

void copy_to_gpu(uint64_t to, const void* from, size_t length) {
    InContext pushed;
    for (size_t done = 0; done < length; done += STAGING_BYTES) {
        size_t count = std::min(STAGING_BYTES, length - done);
        memcpy(staging, static_cast<const uint8_t*>(from) + done, count);
        must("cuMemcpyHtoDAsync_v2", to + done, staging, count, stream);
        must("cuStreamSynchronize", stream);
    }
}

}  // namespace card

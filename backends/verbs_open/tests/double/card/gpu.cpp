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
static void *libcuda, *cuda_context, *stream;
static uint8_t* staging;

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

// Waiting for the GPU is what takes time, so copies are queued on the one stream, which keeps their order.
struct Read {
    void* to;
    uint64_t from;
    size_t length, staged_at;
};
static auto& reads = *new std::vector<Read>;
static size_t reads_queued, staged;

// Neighbours in GPU memory are read by one copy.
static void queue_reads() {
    while (reads_queued < reads.size()) {
        const Read& first = reads[reads_queued];
        size_t length = 0;
        while (reads_queued < reads.size() && reads[reads_queued].from == first.from + length)
            length += reads[reads_queued++].length;
        must("cuMemcpyDtoHAsync_v2", staging + first.staged_at, first.from, length, stream);
    }
}

void finish_copies() {
    if (!staged) return;
    InContext pushed;
    queue_reads();
    must("cuStreamSynchronize", stream);
    for (const Read& read : reads) memcpy(read.to, staging + read.staged_at, read.length);
    reads.clear();
    reads_queued = staged = 0;
}

void finish_reads() {
    if (!reads.empty()) finish_copies();
}

static size_t stage(size_t length) {
    if (staged + length > STAGING_BYTES) finish_copies();
    return std::exchange(staged, staged + length);
}

void start_read(void* to, uint64_t from, size_t length) {
    for (size_t done = 0; done < length; done += STAGING_BYTES) {
        size_t count = std::min(STAGING_BYTES, length - done), at = stage(count);
        reads.push_back({static_cast<uint8_t*>(to) + done, from + done, count, at});
    }
}

void start_write(uint64_t to, const void* from, size_t length) {
    InContext pushed;
    queue_reads();
    for (size_t done = 0; done < length; done += STAGING_BYTES) {
        size_t count = std::min(STAGING_BYTES, length - done);
        stage(-staged % BLOCK);  // so that a word is copied as one
        uint8_t* copy = staging + stage(count);
        memcpy(copy, static_cast<const uint8_t*>(from) + done, count);
        must("cuMemcpyHtoDAsync_v2", to + done, copy, count, stream);
    }
}

}  // namespace card

// A libcuda.so.1 with no GPU: the calls that the double and NVIDIA's GPUNetIO make. Its memory faults when the CPU
// touches it, as a GPU's does, and only its copies reach it. A stream's copies happen as late as they may.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <vector>

constexpr size_t POOL_BYTES = size_t(1) << 30, GPU_PAGE = 1 << 16;
constexpr int INVALID_VALUE = 1, NO_MEMORY = 2, NOT_FOUND = 500;

// One mapping: the addresses that callers see, which are never readable, and then the memory behind them.
static char* const pool = [] {
    auto* start = static_cast<char*>(
        mmap(nullptr, 2 * POOL_BYTES + GPU_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    start += -uintptr_t(start) % GPU_PAGE;
    mprotect(start + POOL_BYTES, POOL_BYTES, PROT_READ | PROT_WRITE);
    return start;
}();
static std::atomic<size_t> used, copies, waits;
static auto& queued = *new std::vector<std::tuple<void*, const void*, size_t>>;  // only the double uses a stream

static bool is_device(const void* address) { return size_t(static_cast<const char*>(address) - pool) < POOL_BYTES; }
static char* behind(const void* address) { return (char*)address + (is_device(address) ? POOL_BYTES : 0); }

extern "C" {

size_t mock_copies() { return copies; }
size_t mock_waits() { return waits; }

// Loaded by itself, this library is in sight only of a lookup that it makes.
int mock_finds_itself() { return dlsym(RTLD_DEFAULT, "mock_copies") != nullptr; }

int cuMemAlloc_v2(void** address, size_t length) {
    size_t rounded = length + -length % GPU_PAGE, start = used.fetch_add(rounded);
    *address = pool + start;
    return start + rounded <= POOL_BYTES ? 0 : NO_MEMORY;
}

int cuMemcpy(void* to, const void* from, size_t length) { return memcpy(behind(to), behind(from), length), 0; }
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t length, void*) {
    return copies++, queued.emplace_back(to, from, length), 0;
}
int cuMemcpyHtoDAsync_v2(void*, const void*, size_t, void*) __attribute__((alias("cuMemcpyDtoHAsync_v2")));

int cuStreamSynchronize(void*) {
    for (auto [to, from, length] : queued) cuMemcpy(to, from, length);
    return waits++, queued.clear(), 0;
}

int cuMemHostAlloc(void** address, size_t length, unsigned) { return *address = new char[length], 0; }

int cuPointerGetAttribute(int* value, int attribute, const void* address) {
    constexpr int MEMORY_TYPE = 2, DEVICE = 2;
    *value = attribute == MEMORY_TYPE ? DEVICE : 0;
    return is_device(address) ? 0 : INVALID_VALUE;
}

int cuMemGetHandleForAddressRange(int* fd, const void* address, size_t length, int, unsigned long long) {
    if (!is_device(address) || uintptr_t(address) % 4096 || length % 4096) return INVALID_VALUE;
    *fd = memfd_create("dma-buf", MFD_CLOEXEC);
    return ftruncate(*fd, length);
}

// As a GPU's driver, it takes only a device's registers for I/O memory.
int cuMemHostRegister_v2(void*, size_t, unsigned flags) { return flags & 4 ? INVALID_VALUE : 0; }

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, void*) {
    *function = reinterpret_cast<void*>(cuMemGetHandleForAddressRange);
    return strcmp(name, "cuMemGetHandleForAddressRange") ? NOT_FOUND : 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
    constexpr int MAJOR = 75, WRITES_ORDERING = 118;  // an H100's; it has whatever else is asked about
    return *value = attribute == MAJOR ? 9 : attribute == WRITES_ORDERING ? 100 : 1, 0;
}

int cuDeviceGet(int* device, int) { return *device = 0, 0; }
int cuCtxGetCurrent(void** context) { return *context = pool, 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return cuCtxGetCurrent(context); }

// The runtime's calls.
int cudaMalloc(void** address, size_t length) { return cuMemAlloc_v2(address, length); }
int cudaMemcpy(void* to, const void* from, size_t length) { return cuMemcpy(to, from, length); }
int cudaMemcpyAsync(void* to, const void* from, size_t length) { return cuMemcpy(to, from, length); }
int cudaMemset(void* to, int byte, size_t length) { return memset(behind(to), byte, length), 0; }
int cudaHostGetDevicePointer(void** mapped, void* address) { return *mapped = address, 0; }
int cudaDeviceGetByPCIBusId(int* device) { return *device = 0, 0; }
int cudaDeviceGetAttribute(int* value, int attribute) { return cuDeviceGetAttribute(value, attribute, 0); }

int cudaPointerGetAttributes(int* type, const void* address) { return *type = is_device(address) ? 2 : 1, 0; }

int mock_succeed() { return 0; }
#define SUCCEEDS(name) int name() __attribute__((alias("mock_succeed")))
SUCCEEDS(cuCtxPushCurrent_v2);
SUCCEEDS(cuCtxPopCurrent_v2);
SUCCEEDS(cuCtxSetCurrent);
SUCCEEDS(cuDevicePrimaryCtxRelease);
SUCCEEDS(cuDevicePrimaryCtxRelease_v2);
SUCCEEDS(cuPointerSetAttribute);
SUCCEEDS(cuStreamCreate);
SUCCEEDS(cudaDeviceSynchronize);
SUCCEEDS(cudaFree);
SUCCEEDS(cudaGetLastError);
SUCCEEDS(cudaHostRegister);
SUCCEEDS(cudaHostUnregister);
SUCCEEDS(cudaStreamCreateWithFlags);
SUCCEEDS(cudaStreamDestroy);
SUCCEEDS(cudaStreamSynchronize);

}  // extern "C"

// libdoca_gpunetio: GPU memory. With no CUDA context it is host memory, for the tests' pretend GPU.
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "objects.hpp"

using namespace stand_in;

enum MemoryType { GPU, GPU_CPU, CPU_GPU };

EXPORT doca_gpu_create(const char* bus_id, Handle* gpu) {
    return call(__func__, [&] {
        Handle& result = out(gpu);
        unsigned part;
        int length = 0;
        expect(bus_id, "a GPU has a PCI address");
        bool matches = sscanf(bus_id, "%x:%x:%x.%x%n", &part, &part, &part, &part, &length) == 4 && !bus_id[length];
        expect(matches, "not a PCI address", NOT_FOUND);
        note("bus_id", bus_id);
        result = make("gpu", {}, {{"real", has_cuda_context()}}).handle;
    });
}
DESTROYS(doca_gpu_destroy, "gpu")

EXPORT doca_gpu_mem_alloc(Handle gpu, size_t size, size_t alignment, unsigned type, void** on_gpu, void** on_cpu) {
    return call(__func__, [&] {
        bool real = is_real(gpu);
        void*& result = out(on_gpu);
        note("type", type), note("alignment", alignment);
        expect(size && !(alignment & (alignment - 1)), "a size, and an alignment of 0 or a power of two");
        expect(type <= CPU_GPU, "no such type of memory");
        expect(type == GPU || on_cpu, "that type of memory has an address for the CPU too");
        if (real && type != GPU) refuse(NOT_SUPPORTED, "on a real GPU the stand-in has only the GPU's own memory");
        alignment = std::max<size_t>(alignment, 1);
        size_t padded = size + alignment;
        void* start = nullptr;
        if (real && foreign<int>(CUDA, "cuMemAlloc_v2", &start, padded)) refuse(NO_MEMORY, "cuMemAlloc failed");
        if (!real) start = mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (start == MAP_FAILED) refuse(NO_MEMORY, "mmap failed");
        if (!real) memset(start, 0xa5, padded);  // nothing promises zeros
        uint64_t address = (number(start) + alignment - 1) / alignment * alignment;
        bool pretended = !real && type != CPU_GPU;
        if (pretended) foreign<void>(DOUBLE, "double_pretend_gpu", address, size);
        make("gpu_memory", {gpu}, {{"address", address}, {"size", size}}).release = [=] {
            if (pretended) foreign<void>(DOUBLE, "double_pretend_gpu", address, size_t(0));
            real ? foreign<int>(CUDA, "cuMemFree_v2", start) : munmap(start, padded);
        };
        result = reinterpret_cast<void*>(address);
        if (type != GPU) *on_cpu = result;
    });
}

EXPORT doca_gpu_mem_free(Handle gpu, void* address) {
    return call(__func__, [&] {
        is_real(gpu);
        for (Object* memory : all("gpu_memory"))
            if (memory->pointer("address") == address && memory->uses[0] == gpu) return remove(*memory);
        expect(false, "not the start of this GPU's live memory");
    });
}

EXPORT doca_gpu_dmabuf_fd(Handle gpu, void* address, size_t size, int* descriptor) {
    return call(__func__, [&] {
        int& result = out(descriptor);
        note("address", number(address)), note("size", size);
        expect(address && size && number(address) % PAGE == 0 && size % PAGE == 0, "a dma-buf is whole pages");
        result = export_dmabuf(gpu, address, size);
    });
}

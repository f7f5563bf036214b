// libdoca_common: versions, errors, devices, doorbell pages, ring memory and dma-bufs.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "objects.hpp"

using namespace stand_in;

namespace {

char version[64] = "STAND-IN VERSION, WHICH lab.py REPLACES";

// The names are the SDK's. The descriptions are not, so a test can tell that a message came from here.
constexpr struct {
    int code;
    const char *name, *description;
} ERRORS[] = {
    {0, "DOCA_SUCCESS", "The stand-in succeeded"},
    {IN_USE, "DOCA_ERROR_IN_USE", "The stand-in's object is in use"},
    {NOT_SUPPORTED, "DOCA_ERROR_NOT_SUPPORTED", "The stand-in does not support that"},
    {INVALID_VALUE, "DOCA_ERROR_INVALID_VALUE", "The stand-in was given a bad value"},
    {NO_MEMORY, "DOCA_ERROR_NO_MEMORY", "The stand-in has no memory"},
    {NOT_FOUND, "DOCA_ERROR_NOT_FOUND", "The stand-in found no such thing"},
    {BAD_STATE, "DOCA_ERROR_BAD_STATE", "The stand-in's object is in the wrong state"},
    {DRIVER, "DOCA_ERROR_DRIVER", "The stand-in's driver failed"},
};

Object* gpu_memory_at(uint64_t address) {
    for (Object* memory : all("gpu_memory"))
        if (address - memory->get("address") < memory->get("size")) return memory;
    return nullptr;
}

// By dma-buf if there is a `gpu`, else by address, which for GPU memory takes the peer-memory module.
Handle make_umem(Handle gpu, Handle dev, void* address, size_t size, uint32_t access) {
    Object& device = find(dev, "dev");
    expect(address && number(address) % PAGE == 0, "ring memory starts on a page");
    expect(size && size % PAGE == 0, "ring memory is whole pages");
    expect(access & 1, "the NIC must be able to write ring memory");
    Object* memory = gpu_memory_at(number(address));
    expect(memory || !gpu, "not memory from doca_gpu_mem_alloc");
    expect(!memory || memory == gpu_memory_at(number(address) + size - 1), "the range leaves its allocation");
    bool readable = !memory || !find(memory->uses[0], "gpu").get("real");

    struct {  // mlx5dv_devx_umem_in
        void* address;
        size_t size;
        uint32_t access;
        uint64_t page_sizes, is_dmabuf;
        int descriptor;
    } asked{gpu ? nullptr : address, size, 1, PAGE, gpu != nullptr, gpu ? export_dmabuf(gpu, address, size) : -1};
    auto* umem = foreign<uint32_t*>(MLX5, "mlx5dv_devx_umem_reg_ex", device.pointer<IbvDomain>("ibv_pd")->context, &asked);
    int error = errno;
    if (gpu) close(asked.descriptor);
    if (!umem) refuse(error == ENOMEM ? NO_MEMORY : DRIVER, strerror(error));
    Object& made = make("umem", {gpu, dev, memory ? memory->handle : nullptr},
                        {{"address", number(address)}, {"size", size}, {"id", *umem}, {"readable", readable},
                         {"context", device.get("context")}});
    made.release = [=] {
        expect(!readable || !msync(address, size, MS_ASYNC), "the memory was freed before its umem");
        expect(!foreign<int>(MLX5, "mlx5dv_devx_umem_dereg", umem), "the firmware still uses the umem", IN_USE);
    };
    return made.handle;
}

}  // namespace

bool stand_in::has_cuda_context() {
    void* context = nullptr;
    return dlopen(CUDA, RTLD_NOW | RTLD_NOLOAD) && !foreign<int>(CUDA, "cuCtxGetCurrent", &context) && context;
}

bool stand_in::is_real(Handle gpu) {
    bool real = find(gpu, "gpu").get("real");
    expect(!real || has_cuda_context(), "no CUDA context is current", BAD_STATE);
    return real;
}

int stand_in::export_dmabuf(Handle gpu, void* address, size_t size) {
    constexpr int DMA_BUF_FD = 1;  // from cuda.h
    int descriptor;
    bool real = is_real(gpu);
    if (switched_off("DMABUF")) refuse(NOT_SUPPORTED, "the GPU's driver exports no dma-buf");
    if (real) {
        if (foreign<int>(CUDA, "cuMemGetHandleForAddressRange", &descriptor, address, size, DMA_BUF_FD, 0ull))
            refuse(NOT_SUPPORTED, "the GPU's driver exports no dma-buf");
        return descriptor;
    }
    if ((descriptor = memfd_create("stand-in-dmabuf", MFD_CLOEXEC)) < 0 || ftruncate(descriptor, size))
        refuse(NO_MEMORY, "no descriptor");
    foreign<void>(DOUBLE, "double_export", descriptor, address);
    return descriptor;
}

extern "C" const char* doca_version_runtime() { return version; }

extern "C" const char* doca_error_get_name(doca_error_t code) {
    for (auto& error : ERRORS)
        if (error.code == code) return error.name;
    return "DOCA_ERROR_UNKNOWN";
}

extern "C" const char* doca_error_get_descr(doca_error_t code) {
    for (auto& error : ERRORS)
        if (error.code == code) return error.description;
    return "The stand-in has no such error";
}

EXPORT doca_rdma_bridge_open_dev_from_pd(IbvDomain* domain, Handle* dev) {
    return call(__func__, [&] {
        Handle& result = out(dev);
        Object* owner = nullptr;
        for (Object* pd : all("pd"))
            if (pd->pointer("ibv_pd") == domain) owner = pd;
        expect(owner, "not the ibv_pd of a live pd");
        result = make("dev", {owner->handle}, {{"ibv_pd", number(domain)}, {"context", owner->get("context")}}).handle;
    });
}
DESTROYS(doca_dev_close, "dev")

EXPORT doca_uar_create(Handle dev, int type, Handle* uar) {
    return call(__func__, [&] {
        enum { BLUEFLAME, NONCACHE, NONCACHE_DEDICATED };
        Handle& result = out(uar);
        Object& device = find(dev, "dev");
        note("type", type);
        expect(type >= BLUEFLAME && type <= NONCACHE_DEDICATED, "no such type of doorbell page");
        if (type == NONCACHE_DEDICATED && switched_off("DEDICATED_UAR")) refuse(DRIVER, "no dedicated pages");
        // For libmlx5, 1 is the context's one shared register, and 0 is a register of one's own.
        void* context = device.pointer<IbvDomain>("ibv_pd")->context;
        auto* page = foreign<DevxUar*>(MLX5, "mlx5dv_devx_alloc_uar", context, uint32_t(type == NONCACHE));
        if (!page) refuse(DRIVER, strerror(errno));
        Object& made = make("uar", {dev}, {{"devx_uar", number(page)}, {"context", device.get("context")}});
        made.release = [page] { foreign<void>(MLX5, "mlx5dv_devx_free_uar", page); };
        result = made.handle;
    });
}
DESTROYS(doca_uar_destroy, "uar")

EXPORT doca_umem_create(Handle dev, void* address, size_t size, uint32_t access, Handle* umem) {
    return call(__func__, [&] {
        Handle& result = out(umem);
        result = make_umem(nullptr, dev, address, size, access);
    });
}

EXPORT doca_umem_gpu_create(Handle gpu, Handle dev, void* address, size_t size, uint32_t access, Handle* umem) {
    return call(__func__, [&] {
        Handle& result = out(umem);
        result = make_umem(find(gpu, "gpu").handle, dev, address, size, access);
    });
}
DESTROYS(doca_umem_destroy, "umem")

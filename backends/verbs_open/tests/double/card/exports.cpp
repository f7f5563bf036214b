// A dma-buf's descriptor does not reveal its memory, so the double notes what CUDA exports. Programs find CUDA's
// functions by dlsym and cuGetProcAddress, which is where it steps in. It also lets a UAR pass for I/O memory.
#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>

#include "card.hpp"

namespace card {

namespace {

// Apart from the card's lock, since these calls also come from threads that hold it.
struct Exports {
    std::mutex lock;
    std::map<std::pair<dev_t, ino_t>, uint64_t> addresses;
    std::map<uint64_t, uint64_t> pretended;  // the start and length of host memory that a test calls a GPU's
    std::set<uint64_t> uars;                 // where programs have mapped them
};

Exports& exports() {
    static Exports& all = *new Exports;
    return all;
}

std::pair<dev_t, ino_t> identity(int fd) {
    struct stat status {};
    fstat(fd, &status);
    return {status.st_dev, status.st_ino};
}

void note_export(int fd, uint64_t address) {
    std::lock_guard held(exports().lock);
    exports().addresses[identity(fd)] = address;
}

std::atomic<void*> cuda_export, cuda_register, cuda_find, cuda_find_v2;

int export_range(int* fd, uint64_t address, size_t length, int type, unsigned long long flags) {
    int status = reinterpret_cast<decltype(&export_range)>(cuda_export.load())(fd, address, length, type, flags);
    if (!status) note_export(*fd, address);
    return status;
}

int register_host_memory(uint64_t address, size_t length, unsigned flags) {
    constexpr unsigned IO_MEMORY = 4;
    if (std::lock_guard held(exports().lock); exports().uars.count(address / PAGE * PAGE)) flags &= ~IO_MEMORY;
    return reinterpret_cast<decltype(&register_host_memory)>(cuda_register.load())(address, length, flags);
}

int find_function(const char* name, void** function, int version, uint64_t flags);
int find_function_v2(const char* name, void** function, int version, uint64_t flags, void* outcome);

void* wrapped(const char* name, void* real) {
    auto wrap = [&](std::atomic<void*>& kept, auto* ours) {
        if (real != reinterpret_cast<void*>(ours)) kept = real;
        return reinterpret_cast<void*>(ours);
    };
    if (!real) return real;
    if (!strcmp(name, "cuMemGetHandleForAddressRange")) return wrap(cuda_export, export_range);
    if (!strcmp(name, "cuMemHostRegister_v2")) return wrap(cuda_register, register_host_memory);
    if (!strcmp(name, "cuGetProcAddress")) return wrap(cuda_find, find_function);
    if (!strcmp(name, "cuGetProcAddress_v2")) return wrap(cuda_find_v2, find_function_v2);
    return real;
}

// Which version of a function is found depends on the version of CUDA that asks.
int wrap_found(int status, const char* name, void** function, int version) {
    if (status) return status;
    if (!strcmp(name, "cuGetProcAddress") && version >= 12000) name = "cuGetProcAddress_v2";
    if (!strcmp(name, "cuMemHostRegister") && version >= 6050) name = "cuMemHostRegister_v2";
    *function = wrapped(name, *function);
    return 0;
}

int find_function(const char* name, void** function, int version, uint64_t flags) {
    auto real = reinterpret_cast<decltype(&find_function)>(cuda_find.load());
    return wrap_found(real(name, function, version, flags), name, function, version);
}

int find_function_v2(const char* name, void** function, int version, uint64_t flags, void* outcome) {
    auto real = reinterpret_cast<decltype(&find_function_v2)>(cuda_find_v2.load());
    return wrap_found(real(name, function, version, flags, outcome), name, function, version);
}

using Lookup = void* (*)(void*, const char*) noexcept;

Lookup libc_dlsym() {
    static std::atomic<Lookup> found;
    for (const char* version : {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"})
        if (!found) found = reinterpret_cast<Lookup>(dlvsym(RTLD_NEXT, "dlsym", version));
    return found;
}

}  // namespace

std::optional<uint64_t> exported_address(int fd) {
    std::lock_guard held(exports().lock);
    auto found = exports().addresses.find(identity(fd));
    return found == exports().addresses.end() ? std::nullopt : std::optional(found->second);
}

void note_uar(const void* view) {
    std::lock_guard held(exports().lock);
    exports().uars.insert(reinterpret_cast<uint64_t>(view));
}

bool is_pretended(uint64_t address) {
    std::lock_guard held(exports().lock);
    auto after = exports().pretended.upper_bound(address);
    return after != exports().pretended.begin() && address - std::prev(after)->first < std::prev(after)->second;
}

void check_dmabuf(int fd, uint64_t offset, uint64_t length) {
    off_t size = lseek(fd, 0, SEEK_END);
    require(size >= 0 || errno != EBADF, EBADF, "not a descriptor");
    require(size <= 0 || offset + length <= uint64_t(size), EINVAL, "the range leaves the dma-buf");
}

}  // namespace card

extern "C" {

// What libc's finds depends on who calls it, so it must be reached by a jump.
__attribute__((optimize("O2"))) void* dlsym(void* library, const char* name) noexcept {
    if (void* ours = card::data_direct_function(name)) return ours;
    card::Lookup real = card::libc_dlsym();
    if (library == RTLD_NEXT || library == RTLD_DEFAULT || strncmp(name, "cu", 2)) return real(library, name);
    return card::wrapped(name, real(library, name));
}

// For a stand-in GPU: the file `fd` is a dma-buf of the memory at `address`.
void double_export(int fd, uint64_t address) { card::note_export(fd, address); }

// For a stand-in GPU: this host memory is its own, until it says so with a length of 0.
void double_pretend_gpu(uint64_t address, uint64_t length) {
    std::lock_guard held(card::exports().lock);
    if (length) card::exports().pretended[address] = length;
    else card::exports().pretended.erase(address);
}

}  // extern "C"

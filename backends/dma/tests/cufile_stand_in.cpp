// A strict stand-in for libcufile.so.0. It keeps a complaint about each misuse, and refuses that call.
// Its buffers are either GPU memory, which it reaches through libcuda, or host memory.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

struct Status {
    int err, cu_err;
};
struct Description {
    int type;
    union {
        int fd;
        void* handle;
    } handle;
    const void* fs_ops;
};

namespace {

constexpr size_t kPage = 4096, kBounce = 1 << 20;
constexpr int kMisuse = 5022;

std::mutex mutex;
std::condition_variable entered;
std::map<void*, int> files;
std::map<const void*, size_t> buffers;
std::map<const void*, int> calls_on;  // each buffer
std::map<std::string, long> counts, failures;
std::string complaints;
bool is_open, kernel_waits, real_gpu, awaits_company;
unsigned status_flags, p2p_targets;
uintptr_t last_handle;
void* bounce;

int complain(const std::string& call, const char* what) {
    complaints += call + ": " + what + "\n";
    return kMisuse;
}

template <class... Arguments>
int cuda(const char* name, Arguments... arguments) {
    if (!real_gpu) return 0;
    static void* library = dlopen("libcuda.so.1", RTLD_NOW);
    const int status = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
    return status ? complain(name, std::to_string(status).c_str()) : 0;
}
void* stream;
bool has_context() {
    void* context = nullptr;
    return !real_gpu || (!cuda("cuCtxGetCurrent", &context) && context);
}
int prepare() {
    constexpr unsigned kNonBlocking = 1;
    return cuda("cuMemHostRegister_v2", bounce, kBounce, 0u) || cuda("cuStreamCreate", &stream, kNonBlocking);
}
int finish() { return cuda("cuStreamDestroy_v2", stream) || cuda("cuMemHostUnregister", bounce); }
int copy(void* to, const void* from, size_t bytes) {
    if (!real_gpu) return memcpy(to, from, bytes), 0;
    return cuda("cuMemcpyAsync", to, from, bytes, stream) || cuda("cuStreamSynchronize", stream);
}

// The error that the call must give, if any.
long enter(const std::string& call, bool may_synchronise = true) {
    ++counts[call];
    if (!is_open && call != "cuFileDriverOpen") return complain(call, "the driver is not open");
    if (may_synchronise && kernel_waits) return complain(call, "a kernel is waiting");
    if (!has_context()) return complain(call, "no context is current");
    return failures[call];
}

ssize_t transfer(const std::string& call, void* handle, const void* base, size_t size, off_t offset, off_t base_offset) {
    std::unique_lock lock(mutex);
    if (calls_on[base]++) complain(call, "a second call on one buffer would create a stream");
    lock.unlock();
    usleep(1000);  // so that calls which may overlap do
    lock.lock();
    entered.notify_all();
    auto has_company = [&] {
        return counts["calls at once"] ||
               std::any_of(calls_on.begin(), calls_on.end(), [&](auto one) { return one.first != base && one.second; });
    };
    if (awaits_company && entered.wait_for(lock, std::chrono::seconds(2), has_company)) ++counts["calls at once"];
    --calls_on[base];
    if (long error = enter(call, false)) return error > 5000 ? -error : (errno = error, -1);
    if (!files.count(handle)) return -complain(call, "the file is not registered");
    if (!buffers.count(base)) return -complain(call, "the buffer is not registered");
    if (base_offset < 0 || base_offset + size > buffers[base]) return -complain(call, "outside the buffer");
    if ((uintptr_t(base) | size | offset | base_offset) % kPage) return -complain(call, "misaligned");
    size = std::min(size, kBounce);  // so a long transfer comes back short
    char* memory = static_cast<char*>(const_cast<void*>(base)) + base_offset;
    ssize_t moved;
    if (call == "cuFileRead") {
        moved = pread(files[handle], bounce, size, offset);
        if (moved > 0 && copy(memory, bounce, moved)) return -5011;
    } else {
        if (copy(bounce, memory, size)) return -5011;
        moved = pwrite(files[handle], bounce, size, offset);
    }
    if (moved > 0) counts[call + " bytes"] += moved;
    return moved;
}

}  // namespace

extern "C" {

Status cuFileDriverOpen() {
    std::lock_guard lock(mutex);
    const char* log = getenv("CUFILE_LOGFILE_PATH");
    close(open(log ? log : "cufile.log", O_WRONLY | O_CREAT, 0600));
    if (int error = enter(__func__)) return {error, 0};
    if (is_open) return {complain(__func__, "opened twice"), 0};
    is_open = !posix_memalign(&bounce, kPage, kBounce) && !prepare();
    return {is_open ? 0 : 5011, 0};
}

Status cuFileDriverGetProperties(unsigned* properties) { return properties[6] = status_flags, Status{}; }

Status cuFileDriverGetP2PFlags(int target, unsigned* flags) { return *flags = p2p_targets >> target & 1, Status{}; }

const char* cufileop_status_error(int) { return "refused"; }

Status cuFileGetVersion(int* version) {
    *version = 1150;
    return {int(failures[__func__]), 0};
}

Status cuFileHandleRegister(void** handle, Description* description) {
    std::lock_guard lock(mutex);
    if (int error = enter(__func__)) return {error, 0};
    if (description->type != 1 || description->fs_ops) return {complain(__func__, "not a plain descriptor"), 0};
    const int flags = fcntl(description->handle.fd, F_GETFL);
    if (flags < 0 || !(flags & O_DIRECT)) return {complain(__func__, "no O_DIRECT"), 0};
    if (flags & (O_APPEND | O_NONBLOCK)) return {complain(__func__, "unsupported flags"), 0};
    files[*handle = reinterpret_cast<void*>(++last_handle << 40)] = description->handle.fd;
    return {};
}

void cuFileHandleDeregister(void* handle) {
    std::lock_guard lock(mutex);
    enter(__func__);
    if (!files.count(handle)) complain(__func__, "not registered");
    else if (fcntl(files[handle], F_GETFL) < 0) complain(__func__, "its descriptor was closed first");
    files.erase(handle);
}

Status cuFileBufRegister(const void* base, size_t length, int flags) {
    std::lock_guard lock(mutex);
    if (int error = enter(__func__)) return {error, 0};
    if (!last_handle) return {complain(__func__, "no file was ever registered"), 0};
    if (flags || !length || uintptr_t(base) % kPage) return {complain(__func__, "bad arguments"), 0};
    return {buffers.emplace(base, length).second ? 0 : 5023, 0};
}

Status cuFileBufDeregister(const void* base) {
    std::lock_guard lock(mutex);
    const int error = enter(__func__);
    return {buffers.erase(base) ? error : complain(__func__, "not registered"), 0};
}

ssize_t cuFileRead(void* handle, void* base, size_t size, off_t offset, off_t base_offset) {
    return transfer(__func__, handle, base, size, offset, base_offset);
}

ssize_t cuFileWrite(void* handle, const void* base, size_t size, off_t offset, off_t base_offset) {
    return transfer(__func__, handle, base, size, offset, base_offset);
}

// For the tests.

void stand_in_start(int on_gpu) {
    files.clear(), buffers.clear(), counts.clear(), failures.clear(), complaints.clear();
    real_gpu = on_gpu, awaits_company = false, status_flags = p2p_targets = 0, last_handle = 0;
}

void stand_in_set_direct(unsigned flags, unsigned by_p2p) { status_flags = flags, p2p_targets = by_p2p; }
void stand_in_await_company() { awaits_company = true; }
const char* stand_in_complaints() { return complaints.c_str(); }
long stand_in_registered() { return files.size() + buffers.size(); }
long stand_in_count(const char* name) { return counts[name]; }
void stand_in_fail(const char* call, int error) { failures[call] = error; }
void stand_in_kernel_waits(int waits) { kernel_waits = waits; }

void stand_in_finish() {
    if (is_open && !finish()) free(bounce);
    is_open = false;
}

void stand_in_freeing(const void* base) {
    std::lock_guard lock(mutex);
    if (buffers.count(base)) complain("free", "the buffer is still registered");
}

// The CUDA calls of the engine, for host memory that poses as a GPU's.
int posed_set_context(void*) { return 0; }
int posed_query(void*) { return 0; }
int posed_copy(void* to, const void* from, size_t bytes, void*) { return memcpy(to, from, bytes), 0; }
int posed_write_word(void*, uint64_t* word, uint64_t value, unsigned) {
    return __atomic_store_n(word, value, __ATOMIC_RELEASE), 0;
}
}

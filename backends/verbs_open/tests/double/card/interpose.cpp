// The libc calls by which libibverbs reaches the kernel. A device node is /dev/null, which sysfs names as 1:3.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <rdma/mlx5-abi.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>

#include "commands.hpp"
#include "ethernet.hpp"

#define NEXT(name) \
    ([] { static auto next = reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name)); return next; }())

namespace card {

constexpr int DESCRIPTORS = 1 << 16;
constexpr char NODES[] = "/dev/infiniband/";

// No lock guards these, since write(2) is called from signal handlers too.
static std::atomic<bool> watched[DESCRIPTORS];
static std::atomic<pid_t> owner;
static std::mutex opening;  // orders starts and stops of the engine

void watch_descriptor(int fd) { watched[fd % DESCRIPTORS] = true; }

// A child between fork and exec closes its copies of descriptors, which must not close the parent's contexts.
static bool is_watched(int fd) { return fd >= 0 && fd < DESCRIPTORS && watched[fd] && owner == getpid(); }

static int failure(int error) { return errno = error, -1; }

static std::string device_at(const char* path) {
    return path && !strncmp(path, NODES, sizeof NODES - 1) ? device_of(path + sizeof NODES - 1) : "";
}

static const char* redirected(const char* path) { return device_at(path).empty() ? path : "/dev/null"; }

// When the node cannot be opened, the library tries this other name for it.
static bool is_denied(const char* path) {
    return path && (!device_at(path).empty() || !strcmp(path, "/dev/char/1:3")) && knob("PERMITTED") == "0";
}

static int open_context(const std::string& device, int fd) {
    std::lock_guard one_at_a_time(opening);
    auto turn = take_turn();
    try {
        Context& context = the().contexts[fd];
        context.fd = fd, context.device = device;
        for (int port = 1, count = port_count(context); port <= count; port++) {
            context.port_states.push_back(port_state(context, port));
            context.ethernet |= read_port(context, port).ethernet;
            context.plugged_in |= !interface_of(context, port).empty();
        }
        the().trace = knob("TRACE") == "1";
        start_engine();
    } catch (const Refusal& refusal) {
        the().contexts.erase(fd);
        close(fd);
        return failure(refusal.error);
    }
    owner = getpid();
    watch_descriptor(fd);
    return fd;
}

template <class Objects>
static std::vector<uint32_t> handles_in(const Objects& objects, const Context& context) {
    std::vector<uint32_t> handles;
    for (auto& [handle, object] : objects)
        if (object.context == &context) handles.push_back(handle);
    return handles;
}

// The kernel would free what is left in silence; the log counts it.
static void close_watched(int fd) {
    std::lock_guard one_at_a_time(opening);
    auto turn = take_turn();
    Card& card = the();
    watched[fd] = false;
    if (card.channels.erase(fd)) return;
    {
        auto closed = card.contexts.extract(fd);
        Context& context = closed.mapped();
        Line line("close");
        add_live_counts(line.text("device", context.device), &context);
        line.write();
        for (uint32_t handle : handles_in(card.flows, context)) card.flows.erase(handle);
        auto objects = handles_in(card.objects, context);
        for (auto newest = objects.rbegin(); newest != objects.rend(); newest++)
            if (auto release = card.objects.extract(*newest).mapped().release) release();
        for (uint32_t handle : handles_in(card.handles, context)) card.handles.erase(handle);
        for (uint32_t handle : handles_in(card.counters, context)) card.counters.erase(handle);
        for (uint32_t handle : handles_in(card.matchers, context)) card.matchers.erase(handle);
        for (uint32_t handle : handles_in(card.pages, context)) release_page(handle);
        for (uint32_t handle : handles_in(card.qps, context)) card.qps.erase(handle);
        for (uint32_t handle : handles_in(card.cqs, context)) card.cqs.erase(handle);
        for (uint32_t handle : handles_in(card.regions, context)) card.regions.erase(handle);
        for (uint32_t handle : handles_in(card.domains, context)) card.domains.erase(handle);
    }
    if (!card.contexts.empty()) return;
    turn.unlock();
    stop_engine();
}

template <class Run>
static int on_context(int fd, Run run) {
    auto turn = take_turn();
    // A card would have steered and counted the frames that came before this command.
    for (uint64_t called = read_clock(); has_frames_before(called); turn = take_turn()) turn.unlock(), usleep(50);
    auto found = the().contexts.find(fd);
    if (found == the().contexts.end()) return EINVAL;
    take_doorbells(true);  // a store to the card cannot be overtaken by a later command
    return run(found->second);
}

static int open_path(const char* path, int flags, mode_t mode) {
    path = ptp_path(path);
    if (is_denied(path)) return failure(EACCES);
    std::string device = device_at(path);
    int fd = NEXT(open)(device.empty() ? path : "/dev/null", flags, mode);
    return fd < 0 || device.empty() ? fd : open_context(device, fd);
}

static void* map(void* address, size_t length, int protection, int flags, int fd, off_t offset) {
    if (!is_watched(fd)) return NEXT(mmap)(address, length, protection, flags, fd, offset);
    auto turn = take_turn();
    if (off_t page = offset / PAGE; page == MLX5_IB_MMAP_CORE_CLOCK << 8 || page == MLX5_IB_MMAP_CLOCK_INFO << 8) {
        if (protection & PROT_WRITE || length != PAGE) return errno = EPERM, MAP_FAILED;
        off_t within = page >> 8 == MLX5_IB_MMAP_CLOCK_INFO ? PAGE : 0;
        return NEXT(mmap)(address, length, protection, flags, clock_descriptor(), within);
    }
    auto found = the().pages.find(offset / PAGE - FIRST_UAR_PAGE);
    if (found == the().pages.end() || found->second.context->fd != fd || length != PAGE)
        return errno = EINVAL, MAP_FAILED;
    // Readable too, or CUDA could not pin it as the ordinary memory that it is.
    void* view = NEXT(mmap)(address, length, protection | PROT_READ, flags, found->second.fd, 0);
    note_uar(view);
    close(found->second.fd);
    found->second.fd = -1;
    return view;
}

}  // namespace card

using namespace card;

extern "C" {

int open(const char* path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return open_path(path, flags, mode);
}
int open64(const char*, int, ...) __attribute__((alias("open")));

int stat(const char* path, struct stat* status) noexcept { return NEXT(stat)(redirected(path), status); }
int stat64(const char* path, struct stat64* status) noexcept { return NEXT(stat64)(redirected(path), status); }

// Where libraries built for an old glibc call, such as conda's.
int __xstat(int, const char* path, struct stat* status) { return stat(path, status); }

int access(const char* path, int mode) noexcept {
    return mode != F_OK && is_denied(path) ? failure(EACCES) : NEXT(access)(redirected(path), mode);
}

// A kernel with RDMA support would answer, and then the library would never list sysfs.
int socket(int domain, int type, int protocol) noexcept {
    if (domain == AF_NETLINK && protocol == NETLINK_RDMA) return failure(EPROTONOSUPPORT);
    return NEXT(socket)(domain, type, protocol);
}

ssize_t write(int fd, const void* bytes, size_t count) {
    if (!is_watched(fd)) return NEXT(write)(fd, bytes, count);
    int error = on_context(fd, [&](Context& context) {
        return run_command(context, static_cast<const uint8_t*>(bytes), count);
    });
    return error ? failure(error) : ssize_t(count);
}

int ioctl(int fd, unsigned long request, ...) noexcept {
    va_list rest;
    va_start(rest, request);
    void* argument = va_arg(rest, void*);
    va_end(rest);
    if (answer_ptp_index(request, argument)) return 0;
    if (request != RDMA_VERBS_IOCTL || !is_watched(fd)) return NEXT(ioctl)(fd, request, argument);
    int error = on_context(fd, [&](Context& context) {
        return run_method(context, *static_cast<ib_uverbs_ioctl_hdr*>(argument));
    });
    return error ? failure(error) : 0;
}

void* mmap(void* address, size_t length, int protection, int flags, int fd, off_t offset) noexcept {
    return card::map(address, length, protection, flags, fd, offset);
}
void* mmap64(void*, size_t, int, int, int, off64_t) noexcept __attribute__((alias("mmap")));

// libmlx5 calls this before it can have a use for the clock, and it is the first call that shows us its ibv_context.
int ibv_cmd_alloc_pd(void* context, void* domain, void* command, size_t command_bytes, void* answer, size_t bytes) {
    void* verbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);  // it may be out of RTLD_NEXT's sight
    auto next = reinterpret_cast<decltype(&ibv_cmd_alloc_pd)>(dlsym(verbs, "ibv_cmd_alloc_pd"));
    dlclose(verbs);
    watch_clock_reads(context);
    return next(context, domain, command, command_bytes, answer, bytes);
}

int close(int fd) {
    if (is_watched(fd)) close_watched(fd);
    return NEXT(close)(fd);
}

}  // extern "C"

// The card's clock, which shows CLOCK_REALTIME. Its registers are memory, so they are set before each read.
// Each interface's PTP clock is /dev/ptp7, which is really /dev/zero.
#include <dlfcn.h>
#include <linux/ethtool.h>
#include <linux/net_tstamp.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <rdma/mlx5-abi.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "ethernet.hpp"

namespace card {

constexpr uint64_t SECOND = 1'000'000'000, COUNTER_MASK = (1ull << 41) - 1, SHIFT = 23;  // as mlx5_core sets them
constexpr uint32_t FREE_RUNNING_REGISTER = 0, REAL_TIME_REGISTER = 0x40;                 // in struct mlx5_init_seg

static int clock_fd = -1;
static uint8_t* clock_pages;  // the registers, then struct mlx5_ib_clock_info
static int64_t clock_offset, real_time_offset;
static bool keeps_real_time;

static uint64_t cycles_at(uint64_t time) { return __uint128_t(time) * CLOCK_KHZ / 1'000'000; }
static uint64_t real_time_at(uint64_t time) { return time += real_time_offset, time / SECOND << 32 | time % SECOND; }

void start_clock() {
    if (clock_pages) return;
    clock_fd = memfd_create("connectx-double-clock", MFD_CLOEXEC);
    require(clock_fd >= 0 && !ftruncate(clock_fd, 2 * PAGE), ENOMEM, "no memory for the clock");
    void* pages = mmap(nullptr, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, clock_fd, 0);
    require(pages != MAP_FAILED, ENOMEM, "no memory for the clock");
    clock_pages = static_cast<uint8_t*>(pages);
    clock_offset = atoll(knob("CLOCK_OFFSET").c_str());
    keeps_real_time = knob("REAL_TIME") == "1";
    real_time_offset = keeps_real_time ? atoll(knob("REAL_TIME_OFFSET").c_str()) : 0;
    read_clock();
}

uint32_t clock_features() {
    return (knob("RAW_CLOCK") == "0" ? 0 : MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET) |
           (knob("REAL_TIME") == "1" ? MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_REAL_TIME_TS : 0);
}

const char* ptp_path(const char* path) {
    if (!path || strcmp(path, "/dev/ptp7")) return path;
    return knob("PTP") == "0" ? "/dev/absent" : "/dev/zero";
}

bool answer_ptp_index(unsigned long request, void* argument) {
    if (request != SIOCETHTOOL) return false;
    auto* info = reinterpret_cast<ethtool_ts_info*>(static_cast<ifreq*>(argument)->ifr_data);
    if (info->cmd != ETHTOOL_GET_TS_INFO) return false;
    info->so_timestamping = SOF_TIMESTAMPING_RAW_HARDWARE, info->phc_index = 7;
    return true;
}

void stop_clock() {
    if (!clock_pages) return;
    munmap(clock_pages, 2 * PAGE), close(clock_fd);
    clock_pages = nullptr, clock_fd = -1;
}

int clock_descriptor() { return clock_fd; }

uint64_t card_time(const timespec& host) { return host.tv_sec * SECOND + host.tv_nsec + clock_offset; }

// Linux's line from cycles to nanoseconds, which starts anew each second.
static void update_clock_info(uint64_t time) {
    auto& info = *reinterpret_cast<mlx5_ib_clock_info*>(clock_pages + PAGE);
    uint64_t start = time / SECOND * SECOND;
    if (info.nsec == start) return;
    uint32_t sign = info.sign;
    __atomic_store_n(&info.sign, sign | MLX5_IB_CLOCK_INFO_KERNEL_UPDATING, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_RELEASE);  // the mark before the fields
    info.nsec = start, info.cycles = cycles_at(start) & COUNTER_MASK;
    info.mult = (1'000'000ull << SHIFT) / CLOCK_KHZ, info.shift = SHIFT;
    info.mask = COUNTER_MASK, info.overflow_period = SECOND;
    __atomic_store_n(&info.sign, sign + 2, __ATOMIC_RELEASE);
}

// Any thread may call it, so a register is never set to an earlier time than it has.
static uint64_t set_registers() {
    timespec host;
    clock_gettime(CLOCK_REALTIME, &host);
    uint64_t time = card_time(host);
    if (!clock_pages) return time;
    auto show = [](uint32_t offset, uint64_t value) {
        auto* word = reinterpret_cast<uint64_t*>(clock_pages + offset);
        for (uint64_t shown = __atomic_load_n(word, __ATOMIC_RELAXED); be64toh(shown) < value;)
            if (__atomic_compare_exchange_n(word, &shown, htobe64(value), false, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) break;
    };
    show(FREE_RUNNING_REGISTER, cycles_at(time));
    if (keeps_real_time) show(REAL_TIME_REGISTER, real_time_at(time));
    return time;
}

// The registers are set first, so that no timestamp lies ahead of them.
uint64_t read_clock() {
    uint64_t time = set_registers();
    if (clock_pages) update_clock_info(time);
    return time;
}

// The double cannot see a load from a register, so it steps in ahead of libmlx5's own function, which makes the load.
void watch_clock_reads(void* ibv_context) {
    using Query = int (*)(void*, void*);
    constexpr int QUERY_RT_VALUES = -16;  // struct verbs_context's calls lie before its ibv_context, a word each
    static Query libmlx5s;
    Query ours = [](void* context, void* values) { return set_registers(), libmlx5s(context, values); };
    Query& entry = static_cast<Query*>(ibv_context)[QUERY_RT_VALUES];
    if (entry && entry != ours) libmlx5s = entry, entry = ours;
}

uint64_t timestamp(const CompletionQueue& cq, uint64_t time) {
    return cq.real_time ? real_time_at(time) : cycles_at(time);
}

}  // namespace card

// A descriptor's clock has the id ~fd << 3 | 3.
extern "C" int clock_gettime(clockid_t clock, timespec* time) noexcept {
    static auto next = reinterpret_cast<decltype(&clock_gettime)>(dlsym(RTLD_NEXT, "clock_gettime"));
    struct stat file;
    if (clock >= 0 || (clock & 7) != 3 || fstat(~(clock >> 3), &file) || file.st_rdev != makedev(1, 5))
        return next(clock, time);
    next(CLOCK_REALTIME, time);
    uint64_t ns = card::card_time(*time) + card::real_time_offset;
    *time = {time_t(ns / card::SECOND), long(ns % card::SECOND)};
    return 0;
}

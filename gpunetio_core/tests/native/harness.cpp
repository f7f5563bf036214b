// Does in C++ what gpunetio's Python does to run exchange.cu, for targets that have no Python here.
#include <gpunetio/recorder/abi.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "backends/verbs_open/csrc/native.h"
#include "gpunetio_core/csrc/native.h"

extern "C" void gpunetio_entry_exchange(const char* parameters);

#define CHECK(holds) ((holds) ? void() : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)))

namespace {

constexpr uint32_t kDepth = 64, kBlocks = 2, kThreads = 64;
constexpr uint64_t kChunk = 4096, kBytes = kBlocks * kThreads * kChunk, kDevice = 1;
constexpr uint64_t kFirst = (1ull << 32) - 100;  // every narrow counter wraps
constexpr uint64_t kSecond = 1000000000;

uint64_t address(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

struct Nic {
    explicit Nic(uint64_t id) : id(id) { CHECK(thread && !gpunetio_soft_open(thread, id, &native)); }
    ~Nic() {
        gpunetio_soft_close(native);
        gpunetio_thread_stop(thread);
    }

    uint32_t share(const void* memory, uint64_t bytes) {
        uint32_t key, rights = GPUNETIO_SOFT_LOCAL_WRITE | GPUNETIO_SOFT_REMOTE_READ | GPUNETIO_SOFT_REMOTE_WRITE;
        CHECK(!gpunetio_soft_register(native, kDevice, address(memory), bytes, rights, nullptr, &key));
        return key;
    }
    gpunetio_buffer buffer(const void* memory, uint64_t bytes) {
        return {address(memory), 0, bytes, kDevice, {share(memory, bytes)}};
    }
    gpunetio_remote remote(const void* memory, uint64_t bytes) {
        return {0, bytes, kDevice, kDevice, 0, 0, 1, 0, {{address(memory), share(memory, bytes)}}};
    }

    uint64_t id;
    gpunetio_thread* thread = gpunetio_thread_start();
    gpunetio_soft_nic* native = nullptr;
};

struct Direction {
    Direction() {
        for (auto& completion : completions) completion[63] = GPUNETIO_MLX5_INVALID << 4;
    }
    gpunetio_mlx5_rings rings() const { return {address(entries), address(completions), address(&record)}; }
    void start(gpunetio_ring& ring) const {
        ring.reserved = ring.completed = kFirst;
        ring.publish_state = kFirst << 32;
        ring.ready = address(marks);
        ring.depth = kDepth;
    }

    alignas(64) uint8_t entries[kDepth][64] = {}, completions[kDepth][64] = {};
    uint64_t marks[kDepth / 64] = {};
    uint32_t record = __builtin_bswap32(kFirst & 0xffff);
};

struct Queue {
    Queue(Nic& nic, uint32_t number) : nic(nic), number(number) {
        for (uint64_t index = kFirst; index < kFirst + kDepth; ++index) claimed[index % kDepth] = index + 1 - kDepth;
        state.relay_due = 1;
        state.device = state.peer = kDevice;
        state.timeout_ns = 60 * kSecond;
        state.report = address(&report);
        state.max_send_bytes = GPUNETIO_MLX5_MAX_WQE_PAYLOAD;
        mlx5.constants.number = number;
        mlx5.constants.depth = kDepth;
        mlx5.constants.max_payload = GPUNETIO_MLX5_MAX_WQE_PAYLOAD;
        mlx5.constants.send = sends.rings();
        mlx5.constants.receive = receives.rings();
        mlx5.constants.doorbell = address(&doorbell);
        mlx5.constants.doorbell_kind = GPUNETIO_MLX5_DOORBELL_HOST;
        mlx5.constants.discard = address(&discard);
        mlx5.constants.discard_key = nic.share(&discard, 8);
        mlx5.constants.claimed = address(claimed);
        mlx5.send_cursor = kFirst << 32 | kFirst % (1 << 24);
        sends.start(mlx5.sends);
        receives.start(mlx5.receives);
        gpunetio_soft_queue spec{mlx5.constants, kDevice, kFirst, kDepth, &report};
        CHECK(!gpunetio_soft_create(nic.native, &spec));
    }
    ~Queue() { gpunetio_soft_destroy(nic.native, number); }

    void connect(const Queue& peer) { CHECK(!gpunetio_soft_connect(nic.native, number, peer.nic.id, peer.number)); }
    gpunetio_queue handle() const { return {address(&state), BACKEND_TAG, 0}; }

    gpunetio_recorder_log log = {};
    alignas(GPUNETIO_RECORDER_BYTES) gpunetio_counters counters[GPUNETIO_RECORDER_SHARDS] = {};
    gpunetio_recorder recorder = {0, 0, address(&log)};
    alignas(GPUNETIO_RECORDER_BYTES) gpunetio_state state = {};
    alignas(GPUNETIO_STATE_BYTES) gpunetio_mlx5_state mlx5 = {};
    gpunetio_report report = {};
    Direction sends, receives;
    uint32_t claimed[kDepth], doorbell = uint32_t(kFirst);
    uint64_t discard = 0;
    Nic& nic;
    uint32_t number;
};

void exchange(Nic& near, Nic& far, const char* name) {
    std::vector<uint64_t> source(kBytes / 8), target(source), back(source);
    uint64_t count = 0;
    Queue a(near, 1), b(far, 2);
    a.connect(b);
    b.connect(a);
    struct {
        gpunetio_queue q, peer;
        gpunetio_buffer source;
        gpunetio_remote target;
        gpunetio_buffer back, inbox;
        gpunetio_remote count;
        uint64_t chunk;
    } parameters{a.handle(),
                 b.handle(),
                 near.buffer(source.data(), kBytes),
                 far.remote(target.data(), kBytes),
                 near.buffer(back.data(), kBytes),
                 far.buffer(back.data(), kChunk),
                 far.remote(&count, 8),
                 kChunk};

    const uint32_t shape[] = {kBlocks, 1, 1, kThreads, 1, 1};
    gpunetio_cpu_stream* stream = gpunetio_cpu_stream_create();
    gpunetio_set_kernels_running(true);
    uint64_t launch = gpunetio_cpu_launch(stream, reinterpret_cast<void*>(gpunetio_entry_exchange), shape,
                                          reinterpret_cast<const char*>(&parameters), sizeof parameters, 1);
    CHECK(launch && gpunetio_cpu_wait(stream, launch, 120 * kSecond));
    gpunetio_set_kernels_running(false);
    char error[1024] = {};
    if (gpunetio_cpu_take_error(stream, launch, error, sizeof error - 1)) fprintf(stderr, "%s\n", error);
    gpunetio_cpu_stream_release(stream);

    CHECK(!error[0] && !a.report.kernel_failure && !b.report.kernel_failure);
    for (uint64_t i = 0; i < source.size(); ++i) CHECK(target[i] == i * 8 * 0x9e3779b97f4a7c15 && back[i] == target[i]);
    printf("%s: %zu bytes and %zu signals arrived\n", name, size_t(kBytes), size_t(count));
}

}  // namespace

int main() {
    std::random_device random;
    uint64_t id = uint64_t(random()) << 32 | 1;
    Nic near(id), far(id + 1);
    exchange(near, near, "one NIC");
    exchange(near, far, "two NICs");
}

// How the proxy thread reaches GPU memory with no CUDA call: the NIC does it, through a QP connected to itself.
#pragma once

#include <unordered_map>

#include "proxy.h"
#include "requests.hpp"

namespace gpunetio::proxy {

struct Add {
    uint64_t address, amount;
    uint32_t key;
};

// All of a device's queues share it, one job at a time. That makes its read, add and write atomic among them.
class Loopback {
public:
    struct Job {
        bool running = false;
        uint32_t failure = 0;
    };
    enum class Way { refused, by_cpu, by_nic };

    explicit Loopback(bool has_atomics) : has_atomics_(has_atomics) {}

    void attach(const gpunetio_proxy_loop* loop);
    bool works() const { return !failure_; }
    void admit(const gpunetio_proxy_region& region, bool on_gpu) { signals_[region.remote_key] = {region, on_gpu}; }
    void expel(uint32_t key);

    // Checks a peer's key, bounds and alignment.
    Way way_of(const Add& add) const;

    // Each is false, and does nothing, while another job runs.
    bool start_flush(Job& job);
    bool start_adds(Job& job, const Add* adds, unsigned count);

    // Never blocks. True if no job is running afterwards.
    bool advance();
    // Waits for the running job.
    void settle();

private:
    struct Signals {
        gpunetio_proxy_region region;
        bool on_gpu;
    };

    void post_adds(int opcode);
    void post(ibv_send_wr* requests, unsigned count);
    void finish(uint32_t failure);

    const bool has_atomics_;
    std::unordered_map<uint32_t, Signals> signals_;
    gpunetio_proxy_loop loop_{};
    uint32_t failure_ = GPUNETIO_MLX5_NIC_FAILED;  // until it has a QP
    Job* job_ = nullptr;
    Add adds_[GPUNETIO_PROXY_RECORDS];
    unsigned count_ = 0;
    bool is_reading_ = false;
};

}  // namespace gpunetio::proxy

#include "loopback.hpp"

#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <new>

namespace gpunetio::proxy {

constexpr uint32_t kWord = sizeof(uint64_t);
constexpr std::chrono::seconds kLongestJob(5);

void Loopback::attach(const gpunetio_proxy_loop* loop) {
    settle();
    loop_ = loop ? *loop : gpunetio_proxy_loop{};
    failure_ = loop ? 0 : GPUNETIO_MLX5_NIC_FAILED;
}

void Loopback::expel(uint32_t key) {
    settle();  // a job that met a dead key would fail the QP
    signals_.erase(key);
}

Loopback::Way Loopback::way_of(const Add& add) const {
    auto found = signals_.find(add.key);
    if (found == signals_.end()) return Way::refused;
    const auto& [region, on_gpu] = found->second;
    uint64_t offset = add.address - region.address;
    if (offset >= region.bytes || region.bytes - offset < kWord || add.address % kWord) return Way::refused;
    // Other peers may be using the NIC's adds on this word, and those are not atomic with the CPU's.
    return on_gpu || has_atomics_ ? Way::by_nic : Way::by_cpu;
}

// The NIC's read of GPU memory cannot pass its earlier writes there.
bool Loopback::start_flush(Job& job) {
    if (!advance()) return false;
    *(job_ = &job) = {true};
    ibv_sge source{loop_.flush.address, kWord, loop_.flush.local_key};
    ibv_send_wr request{0, nullptr, &source, 1, IBV_WR_RDMA_WRITE};
    request.wr.rdma = {loop_.scratch.address, loop_.scratch.remote_key};
    post(&request, 1);
    return true;
}

bool Loopback::start_adds(Job& job, const Add* adds, unsigned count) {
    if (!advance()) return false;
    *(job_ = &job) = {true};
    std::copy_n(adds, count_ = count, adds_);
    is_reading_ = !has_atomics_;
    post_adds(has_atomics_ ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_RDMA_READ);
    return true;
}

bool Loopback::advance() {
    if (!job_) return true;
    auto* cq = reinterpret_cast<ibv_cq*>(loop_.cq);
    ibv_wc cqe;
    int count = cq->context->ops.poll_cq(cq, 1, &cqe);
    if (!count) return false;
    if (count < 0 || cqe.status != IBV_WC_SUCCESS) {
        finish(count < 0 ? uint32_t(GPUNETIO_MLX5_NIC_FAILED) : code_of(cqe));
    } else if (is_reading_) {
        // Each add gets a write of its own, so that the words rise in the order in which they were signalled.
        auto* values = reinterpret_cast<uint64_t*>(loop_.scratch.address);
        for (unsigned i = 0; i < count_; ++i) {
            for (unsigned earlier = 0; earlier < i; ++earlier)
                if (adds_[earlier].address == adds_[i].address) values[i] = values[earlier];
            values[i] += adds_[i].amount;
        }
        is_reading_ = false;
        post_adds(IBV_WR_RDMA_WRITE);
    } else {
        finish(0);
    }
    return !job_;
}

void Loopback::settle() {
    const auto end = std::chrono::steady_clock::now() + kLongestJob;
    while (!advance()) {
        if (std::chrono::steady_clock::now() > end) return finish(GPUNETIO_MLX5_NIC_FAILED);
        sched_yield();
    }
}

void Loopback::post_adds(int opcode) {
    ibv_sge words[GPUNETIO_PROXY_RECORDS];
    ibv_send_wr requests[GPUNETIO_PROXY_RECORDS];
    for (unsigned i = 0; i < count_; ++i) {
        const Add& add = adds_[i];
        words[i] = {loop_.scratch.address + i * kWord, kWord, loop_.scratch.local_key};
        requests[i] = {0, nullptr, words + i, 1, opcode};
        if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) requests[i].wr.atomic = {add.address, add.amount, 0, add.key};
        else requests[i].wr.rdma = {add.address, add.key};
        link(requests[i]);
    }
    post(requests, count_);
}

void Loopback::post(ibv_send_wr* requests, unsigned count) {
    if (failure_) finish(failure_);
    else if (!post_list(reinterpret_cast<ibv_qp*>(loop_.qp), requests, count)) finish(GPUNETIO_MLX5_POST_REFUSED);
}

void Loopback::finish(uint32_t failure) {
    *job_ = {false, failure_ = failure};
    job_ = nullptr;
    is_reading_ = false;
}

}  // namespace gpunetio::proxy

using gpunetio::proxy::Loopback;

void* gpunetio_loopback_create(int has_atomics) { return new (std::nothrow) Loopback(has_atomics); }

void gpunetio_loopback_destroy(void* loopback) { delete static_cast<Loopback*>(loopback); }

void gpunetio_loopback_attach(void* loopback, const gpunetio_proxy_loop* loop) {
    static_cast<Loopback*>(loopback)->attach(loop);
}

int gpunetio_loopback_works(void* loopback) { return static_cast<Loopback*>(loopback)->works(); }

int gpunetio_loopback_admit(void* loopback, const gpunetio_proxy_region* region, int on_gpu) try {
    static_cast<Loopback*>(loopback)->admit(*region, on_gpu);
    return 0;
} catch (const std::bad_alloc&) {
    return ENOMEM;
}

void gpunetio_loopback_expel(void* loopback, uint32_t remote_key) { static_cast<Loopback*>(loopback)->expel(remote_key); }

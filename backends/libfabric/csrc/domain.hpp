// One device: a provider's domain and the memory registered with it.
#pragma once

#include <gpunetio/host.h>

#include <cstring>
#include <unordered_map>
#include <vector>

#include "provider.hpp"

namespace gpunetio::ofi {

struct Region {
    uint8_t* start;
    uint64_t bytes;
    uint32_t rights;
    gpunetio_copier* copier;  // null for host memory
    int gpu;
    bool direct;  // the provider reaches it; otherwise its bytes travel in messages
    bool closing = false;
    Owned<fid_mr> registration;  // null with FI_MR_ENDPOINT, where each queue has its own

    bool holds(uint64_t offset, uint64_t count) const { return offset <= bytes && count <= bytes - offset; }
    uint64_t offset_of(uint64_t address) const { return address - reinterpret_cast<uint64_t>(start); }

    Owned<fid_mr> enrol(Provider& provider, fid_ep* endpoint) const {
        const uint64_t access = FI_WRITE | (rights & GPUNETIO_OFI_WRITABLE ? FI_READ : 0) |
                                (rights & GPUNETIO_OFI_PEER_READS ? FI_REMOTE_READ : 0) |
                                (rights & GPUNETIO_OFI_PEER_WRITES ? FI_REMOTE_WRITE : 0);
        return provider.enrol(start, bytes, access, copier ? gpu : -1, endpoint);
    }

    // These take at most a message's payload, and return false if CUDA failed.
    bool load(void* to, uint64_t offset, uint64_t count) const {
        if (count && copier && (copier->copy(copier, copier->staging, start + offset, count) || copier->finish(copier)))
            return false;
        if (count) memcpy(to, copier ? copier->staging : start + offset, count);
        return true;
    }
    bool store(uint64_t offset, const void* from, uint64_t count) const {
        if (!count) return true;
        memcpy(copier ? copier->staging : start + offset, from, count);
        return !copier || !(copier->copy(copier, start + offset, copier->staging, count) || copier->finish(copier));
    }
};

class Paused {
public:
    explicit Paused(gpunetio_thread* thread) : thread_(thread) { thread_->pause(thread_); }
    Paused(const Paused&) = delete;
    ~Paused() { thread_->resume(thread_); }

private:
    gpunetio_thread* thread_;
};

}  // namespace gpunetio::ofi

// Only the host thread, or whoever has paused it, touches this: libfabric was promised FI_THREAD_DOMAIN.
struct gpunetio_ofi_domain {
    gpunetio::ofi::Provider provider;
    gpunetio_thread* thread;
    bool ordered;
    std::chrono::duration<double> connect_timeout;
    std::unordered_map<uint64_t, gpunetio::ofi::Region> regions;
    std::vector<gpunetio_ofi_queue*> queues;

    gpunetio::ofi::Region* find(uint64_t number) {
        auto found = regions.find(number);
        return found == regions.end() || found->second.closing ? nullptr : &found->second;
    }
};

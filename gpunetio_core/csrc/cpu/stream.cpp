// Streams of the cpu executor: a thread that runs launches in order, and an OS thread per resident block.
#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <map>
#include <system_error>
#include <thread>

#include "../native.h"
#include "../signals_blocked.hpp"
#include "block.hpp"

using gpunetio::cpu::Block;
using gpunetio::cpu::Launch;

namespace {

// Each fiber takes two memory mappings, of which Linux allows a process 65,530.
constexpr uint64_t kResidentThreads = 8192, kResidentBlocks = 128;

void run(Launch& launch) {
    uint64_t resident = std::min({launch.blocks(), kResidentThreads / launch.threads(), kResidentBlocks});
    std::vector<std::thread> others;
    try {
        others.reserve(resident);
        // Short kernels are often over before every thread has started.
        while (others.size() + 1 < resident && launch.next_block < launch.blocks())
            others.emplace_back(Block::serve, std::ref(launch));
    } catch (const std::exception& error) {
        launch.fail(std::string("a thread for one of its blocks could not start (") + error.what() +
                    "); raise the limit on processes (ulimit -u)");
    }
    Block::serve(launch);
    for (std::thread& thread : others) thread.join();
    fflush(stdout);  // the kernel's printf
}

struct Stream {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::unique_ptr<Launch>> queued;  // the first is running
    std::map<uint64_t, std::string> errors;
    uint64_t launched = 0, ended = 0;
    bool served = false, released = false;

    // The thread leaves when there is nothing to do for a while, so idle streams cost nothing.
    void serve() {
        std::unique_lock lock(mutex);
        while (changed.wait_for(lock, std::chrono::milliseconds(100), [&] { return !queued.empty() || released; }) &&
               !queued.empty()) {
            Launch& launch = *queued.front();
            lock.unlock();
            run(launch);
            lock.lock();
            if (!launch.error.empty()) errors[launch.number] = launch.error;
            ended = launch.number;
            queued.pop_front();
            changed.notify_all();
        }
        served = false;
    }
};

}  // namespace

struct gpunetio_cpu_stream {
    std::shared_ptr<Stream> shared = std::make_shared<Stream>();
};

gpunetio_cpu_stream* gpunetio_cpu_stream_create() { return new gpunetio_cpu_stream; }

void gpunetio_cpu_stream_release(gpunetio_cpu_stream* handle) {
    Stream& stream = *handle->shared;
    {
        std::lock_guard lock(stream.mutex);
        stream.released = true;
    }
    stream.changed.notify_all();
    delete handle;
}

uint64_t gpunetio_cpu_launch(gpunetio_cpu_stream* handle, void* entry, const uint32_t* shape, const char* parameters,
                             size_t bytes, uint64_t seed) try {
    auto launch = std::make_unique<Launch>();
    launch->entry = reinterpret_cast<void (*)(const char*)>(entry);
    launch->grid = {shape[0], shape[1], shape[2]};
    launch->block = {shape[3], shape[4], shape[5]};
    launch->parameters.resize(bytes / sizeof(Launch::Chunk) + 1);
    memcpy(launch->parameters.data(), parameters, bytes);
    launch->seed = seed;

    Stream& stream = *handle->shared;
    std::lock_guard lock(stream.mutex);
    if (!stream.served) {
        gpunetio::SignalsBlocked blocked;
        std::thread(&Stream::serve, handle->shared).detach();
        stream.served = true;
    }
    launch->number = ++stream.launched;
    stream.queued.push_back(std::move(launch));
    stream.changed.notify_all();
    return stream.launched;
} catch (const std::system_error& error) {
    errno = error.code().value();
    return 0;
}

int gpunetio_cpu_wait(gpunetio_cpu_stream* handle, uint64_t launch, uint64_t timeout_ns) {
    Stream& stream = *handle->shared;
    std::unique_lock lock(stream.mutex);
    auto ended = [&] { return stream.ended >= launch; };
    return timeout_ns ? stream.changed.wait_for(lock, std::chrono::nanoseconds(timeout_ns), ended) : ended();
}

void gpunetio_cpu_kill(gpunetio_cpu_stream* handle, uint64_t launch) {
    Stream& stream = *handle->shared;
    std::lock_guard lock(stream.mutex);
    if (launch > stream.ended && launch <= stream.launched)
        stream.queued[launch - stream.ended - 1]->fail("it did not end after an abort, and was stopped");
}

size_t gpunetio_cpu_take_error(gpunetio_cpu_stream* handle, uint64_t launch, char* text, size_t capacity) {
    Stream& stream = *handle->shared;
    std::lock_guard lock(stream.mutex);
    auto error = stream.errors.extract(launch);
    return error ? error.mapped().copy(text, capacity) : 0;
}

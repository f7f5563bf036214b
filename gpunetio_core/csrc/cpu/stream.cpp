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
namespace check = gpunetio::cpu::check;

namespace {

// Each fiber takes two memory mappings, of which Linux allows a process 65,530.
constexpr uint64_t kResidentThreads = 8192, kResidentBlocks = 128;

void run(Launch& launch) {
    uint64_t resident = std::min(launch.blocks(), gpunetio_cpu_resident_blocks(launch.threads()));
    launch.is_resident = resident == launch.blocks();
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
    // A kernel, a wait for a launch of another stream, or neither.
    struct Item {
        std::unique_ptr<Launch> launch;
        std::shared_ptr<Stream> other;
        uint64_t awaited = 0;
        check::Clock known = check::StreamOrder::of_host();
    };

    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Item> queued;  // the first is running
    std::map<uint64_t, std::string> errors;
    uint64_t launched = 0, ended = 0;
    bool served = false, released = false;
    check::StreamOrder order;

    // The thread leaves when there is nothing to do for a while, so idle streams cost nothing.
    void serve() {
        std::unique_lock lock(mutex);
        while (changed.wait_for(lock, std::chrono::milliseconds(100), [&] { return !queued.empty() || released; }) &&
               !queued.empty()) {
            const Item& item = queued.front();
            const uint64_t number = ended + 1;
            lock.unlock();
            if (item.other) item.other->await(item.awaited), order.follow(item.other->order, item.awaited);
            check::LaunchOrder* const launch_order = item.launch ? &item.launch->order : nullptr;
            order.begin(number, item.known, launch_order);
            if (item.launch) run(*item.launch);
            order.end(number, launch_order);
            lock.lock();
            ++ended;
            if (item.launch && !item.launch->error.empty()) errors[ended] = item.launch->error;
            queued.pop_front();
            changed.notify_all();
        }
        served = false;
    }

    void await(uint64_t launch) {
        std::unique_lock lock(mutex);
        changed.wait(lock, [&] { return ended >= launch; });
    }
};

}  // namespace

struct gpunetio_cpu_stream {
    std::shared_ptr<Stream> shared = std::make_shared<Stream>();
};

struct gpunetio_cpu_end {
    check::Clock known;
};

uint64_t gpunetio_cpu_standstill() { return Block::standstill(); }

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

// The item's number, or 0 with errno set.
static uint64_t enqueue(gpunetio_cpu_stream* handle, Stream::Item item) try {
    Stream& stream = *handle->shared;
    std::lock_guard lock(stream.mutex);
    if (!stream.served) {
        gpunetio::SignalsBlocked blocked;
        std::thread(&Stream::serve, handle->shared).detach();
        stream.served = true;
    }
    stream.queued.push_back(std::move(item));
    stream.changed.notify_all();
    return ++stream.launched;
} catch (const std::system_error& error) {
    errno = error.code().value();
    return 0;
}

uint64_t gpunetio_cpu_launch(gpunetio_cpu_stream* handle, void* entry, const uint32_t* shape, const char* parameters,
                             size_t bytes, uint64_t seed) {
    if (!entry) return enqueue(handle, {});
    auto launch = std::make_unique<Launch>();
    launch->entry = reinterpret_cast<void (*)(const char*)>(entry);
    launch->grid = {shape[0], shape[1], shape[2]};
    launch->block = {shape[3], shape[4], shape[5]};
    launch->parameters.resize(bytes / sizeof(Launch::Chunk) + 1);
    memcpy(launch->parameters.data(), parameters, bytes);
    launch->seed = seed;
    return enqueue(handle, {std::move(launch)});
}

int gpunetio_cpu_follow(gpunetio_cpu_stream* handle, gpunetio_cpu_stream* other, uint64_t launch) {
    if (handle == other) return 0;
    if (!gpunetio_cpu_wait(other, launch, 0)) return enqueue(handle, {nullptr, other->shared, launch}) ? 0 : errno;
    const std::unique_ptr<gpunetio_cpu_end> end(gpunetio_cpu_end_of(other, launch));
    return end ? gpunetio_cpu_follow_end(handle, end.get()) : 0;
}

gpunetio_cpu_end* gpunetio_cpu_end_of(gpunetio_cpu_stream* handle, uint64_t launch) {
    const check::Clock known = handle->shared->order.end_of(launch);
    return known.entries().empty() ? nullptr : new gpunetio_cpu_end{known};
}

int gpunetio_cpu_follow_end(gpunetio_cpu_stream* handle, const gpunetio_cpu_end* end) {
    if (!handle) return check::StreamOrder::tell_host(end->known), 0;
    Stream::Item item;
    item.known |= end->known;
    return enqueue(handle, std::move(item)) ? 0 : errno;
}

void gpunetio_cpu_end_release(gpunetio_cpu_end* end) { delete end; }

uint64_t gpunetio_cpu_last(gpunetio_cpu_stream* handle) {
    std::lock_guard lock(handle->shared->mutex);
    return handle->shared->launched;
}

uint64_t gpunetio_cpu_resident_blocks(uint32_t threads) { return std::min(kResidentThreads / threads, kResidentBlocks); }

int gpunetio_cpu_wait(gpunetio_cpu_stream* handle, uint64_t launch, uint64_t timeout_ns) {
    Stream& stream = *handle->shared;
    std::unique_lock lock(stream.mutex);
    auto ended = [&] { return stream.ended >= launch; };
    return timeout_ns ? stream.changed.wait_for(lock, std::chrono::nanoseconds(timeout_ns), ended) : ended();
}

void gpunetio_cpu_kill(gpunetio_cpu_stream* handle, uint64_t launch) {
    Stream& stream = *handle->shared;
    std::lock_guard lock(stream.mutex);
    if (launch <= stream.ended || launch > stream.launched) return;
    if (Launch* kernel = stream.queued[launch - stream.ended - 1].launch.get())
        kernel->fail("it did not end after an abort, and was stopped");
}

size_t gpunetio_cpu_take_error(gpunetio_cpu_stream* handle, uint64_t launch, char* text, size_t capacity) {
    Stream& stream = *handle->shared;
    std::lock_guard lock(stream.mutex);
    auto error = stream.errors.extract(launch);
    return error ? error.mapped().copy(text, capacity) : 0;
}

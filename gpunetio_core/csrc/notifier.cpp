// Turns a peer's store to a word of host memory into a readable descriptor. No interrupt comes with such a store.
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "native.h"
#include "signals_blocked.hpp"

using Clock = std::chrono::steady_clock;

struct gpunetio_notifier {
    struct Watch {
        const uint64_t* word;
        uint64_t known;
        bool is_readable;

        bool has_news() const { return __atomic_load_n(word, __ATOMIC_RELAXED) != known; }
    };

    std::mutex mutex;
    std::condition_variable wake;
    std::map<int, Watch> watches;  // by descriptor
    bool is_stopping = false;
    std::thread thread;

    // After news it looks often, and ever more seldom while there is none.
    void run() {
        constexpr std::chrono::nanoseconds kShortestPause(20'000), kLongestPause(500'000);
        pthread_setname_np(pthread_self(), "gpunetio-notice");
        std::unique_lock lock(mutex);
        for (auto last_news = Clock::now(); !is_stopping;) {
            for (auto& [fd, watch] : watches)
                if (!watch.is_readable && watch.has_news()) {
                    watch.is_readable = eventfd_write(fd, 1) == 0;
                    last_news = Clock::now();
                }
            const std::chrono::nanoseconds quiet = Clock::now() - last_news;
            if (watches.empty()) wake.wait(lock);
            else wake.wait_for(lock, std::clamp(quiet / 32, kShortestPause, kLongestPause));
        }
    }
};

gpunetio_notifier* gpunetio_notifier_start() {
    gpunetio::SignalsBlocked blocked;
    auto notifier = std::make_unique<gpunetio_notifier>();
    try {
        notifier->thread = std::thread(&gpunetio_notifier::run, notifier.get());
    } catch (const std::system_error& error) {
        errno = error.code().value();
        return nullptr;
    }
    return notifier.release();
}

void gpunetio_notifier_stop(gpunetio_notifier* notifier) {
    {
        const std::lock_guard lock(notifier->mutex);
        notifier->is_stopping = true;
    }
    notifier->wake.notify_one();
    notifier->thread.join();
    delete notifier;
}

void gpunetio_notifier_watch(gpunetio_notifier* notifier, int fd, const uint64_t* word, uint64_t known) {
    const std::lock_guard lock(notifier->mutex);
    const auto [place, is_new] = notifier->watches.try_emplace(fd, gpunetio_notifier::Watch{word, known, false});
    auto& watch = place->second;
    watch.known = known;
    if (const bool has_news = watch.has_news(); has_news != watch.is_readable) {
        eventfd_t count;
        if ((has_news ? eventfd_write(fd, 1) : eventfd_read(fd, &count)) == 0 || !has_news) watch.is_readable = has_news;
    }
    if (is_new) notifier->wake.notify_one();
}

void gpunetio_notifier_forget(gpunetio_notifier* notifier, int fd) {
    const std::lock_guard lock(notifier->mutex);
    notifier->watches.erase(fd);
}

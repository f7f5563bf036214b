// The race checker. It follows what each thread is sure has happened, by the guarantees alone, and reports a post and
// another access to the same bytes when neither is sure of the other.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "counter.hpp"
#include "shadow.hpp"

namespace gpunetio::cpu::check {

// What the whole process shares. Its mutex also guards every stream's and launch's part.
struct Checker {
    static constexpr size_t kRememberedPosts = 1 << 20;

    struct Post {
        std::shared_ptr<Origin> origin;
        Clock known;  // to its thread
        uint64_t ticket;
    };

    static Checker& get();
    static inline std::atomic<bool> is_on{false};  // from the first checked device on

    std::shared_ptr<Queue> queue_at(uint64_t state);
    void retire(uint64_t state);
    Post* post(uint64_t number);
    Clock signalled(uint64_t word, uint64_t value);
    // Drops what says only that posts have finished which ended with their launch anyway.
    Clock tidied(const Clock& known) const;
    void learn(Clock& clock, const Clock& known) const;

    std::string name_of(uint64_t device) const;
    std::string describe(const Buffer& buffer, uint64_t address) const;
    std::string describe(const Race& race, const Access& later, const std::string& rule) const;
    std::string describe(const Reliance& unsound) const;

    std::mutex mutex;
    Shadow shadow;
    Clock host;   // one for all of Python's threads
    Clock ended;  // of all launches that have, whether or not anyone has waited for them
    std::map<uint64_t, Clock> published;  // by the address of an atomic
    std::map<uint64_t, Counter> counters;
    std::map<std::pair<uint64_t, uint64_t>, std::map<std::shared_ptr<Queue>, Counter>> sent;  // from one device to another
    std::map<uint64_t, std::string> device_names;
    std::deque<Post> posts;
    uint64_t first_post = 1;
    uint32_t streams = 0;

private:
    std::string describe(const Access& access) const;

    std::unordered_map<uint64_t, std::shared_ptr<Queue>> queues_;  // by their states
    std::map<uint32_t, std::shared_ptr<Queue>> by_realm_;
    uint32_t next_realm_ = 1;
};

std::string thread_of(const Origin& origin);
std::string lines_of(const Origin& origin);

// How a fault's text begins if Python is to raise a RaceError.
constexpr char kRaceMark[] = "race: ";

}  // namespace gpunetio::cpu::check

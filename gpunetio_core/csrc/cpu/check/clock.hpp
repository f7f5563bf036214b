// Vector clocks. One entry can stand for a whole block or a stream's launches, so a clock stays small however many
// threads it covers.
#pragma once

#include <cstdint>
#include <memory>
#include <tuple>
#include <vector>

namespace gpunetio::cpu::check {

// As a clock's entry, it covers a thread up to `time`; with no thread, a block; and with no launch, the first `time`
// launches of a stream. Blocks and threads count from 1.
struct Moment {
    // 0 says that those threads' own accesses have happened. Any other says so of their posts, for one queue and promise.
    uint32_t realm;
    uint32_t stream, launch, block, thread, time;

    auto actor() const { return std::tie(realm, stream, launch, block, thread); }
};

// A value. Copies share their entries.
class Clock {
public:
    Clock() = default;
    explicit Clock(std::vector<Moment> entries);
    static Clock join(std::vector<Clock> clocks);

    Clock& operator|=(const Clock& other);
    bool is(const Clock& other) const { return entries_ == other.entries_; }
    bool covers(const Moment& moment, uint32_t realm = 0) const;
    bool covers_launch(const Moment& moment, uint32_t realm = 0) const;
    const std::vector<Moment>& entries() const;

private:
    uint32_t time_of(const Moment& actor) const;

    std::shared_ptr<const std::vector<Moment>> entries_;  // in order, and none is covered by another
};

}  // namespace gpunetio::cpu::check

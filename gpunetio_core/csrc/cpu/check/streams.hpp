// What the checker knows of a stream and a launch. Each call does nothing until a checked device has been opened.
#pragma once

#include <map>

#include "rules.hpp"

namespace gpunetio::cpu::check {

struct LaunchOrder {
    Moment moment{};
    Clock start;
    std::vector<Clock> block_ends;
    std::vector<std::shared_ptr<Origin>> posts;
};

class StreamOrder {
public:
    static Clock of_host();
    static void tell_host(const Clock& known);

    // `item` counts a stream's launches and waits from 1. `enqueued` is what the host knew then.
    void begin(uint64_t item, const Clock& enqueued, LaunchOrder* launch);
    void follow(const StreamOrder& other, uint64_t item);
    void end(uint64_t item, LaunchOrder* launch);
    Clock end_of(uint64_t item) const;

private:
    static constexpr size_t kRememberedEnds = 256;

    Clock at_end_of(uint64_t item) const;

    uint32_t number_ = 0;
    Clock known_;
    std::map<uint64_t, Clock> ends_;
};

}  // namespace gpunetio::cpu::check

// A signal's adds, and what a waiter for some value can be sure of.
#pragma once

#include <algorithm>
#include <deque>
#include <map>

#include "clock.hpp"

namespace gpunetio::cpu::check {

class Counter {
public:
    void add(uint64_t amount, Clock carried) {
        adds_.push_back({total_, std::move(carried)});
        total_ += amount;
        if (adds_.size() > 2 * kRemembered) forget();
    }

    // The adds could have landed in the order of their posting, so no others are certain.
    Clock at(uint64_t value) {
        if (!value) return {};
        const size_t count = std::partition_point(adds_.begin(), adds_.end(), [&](const Add& add) { return add.before < value; }) - adds_.begin();
        const auto& [counted, so_far] = *std::prev(joined_.upper_bound(count));
        std::vector<Clock> clocks{so_far};
        for (size_t index = counted; index < count; ++index) clocks.push_back(adds_[index].carried);
        return joined_[count] = Clock::join(std::move(clocks));
    }

    // Someone has stored to it, presumably a zero.
    void clear() { joined_ = {{0, at(~uint64_t(0))}}, adds_.clear(), total_ = 0; }

private:
    static constexpr size_t kRemembered = 4096;  // a waiter that is further behind counts as having seen the older ones

    struct Add {
        uint64_t before;  // the sum of the earlier ones
        Clock carried;
    };

    void forget() {
        joined_ = {{0, at(adds_[kRemembered].before)}};
        adds_.erase(adds_.begin(), adds_.begin() + kRemembered);
    }

    uint64_t total_ = 0;
    std::deque<Add> adds_;
    std::map<size_t, Clock> joined_{{0, {}}};  // of the first so many
};

}  // namespace gpunetio::cpu::check

// A signal's adds, and what a waiter for some value can be sure of.
#pragma once

#include <algorithm>
#include <deque>
#include <map>

#include "shadow.hpp"

namespace gpunetio::cpu::check {

// A use of a put's target that only a wait for `value` has put after the put.
struct Reliance {
    Race use;
    Access later;
    uint64_t value;
    uint64_t without = 0;  // the sum of the adds that can land before that put

    bool is_sound() const { return without < value; }
};

class Counter {
public:
    // Gives a reliance that this add has shown to be unsound, if any.
    std::optional<Reliance> add(uint64_t amount, Clock carried, uint64_t post) {
        std::optional<Reliance> broken;
        for (Reliance& one : reliances_)
            if (one.is_sound() && !one.use.earlier.origin->has_finished(carried) && (one.without += amount, !one.is_sound())) broken = one;
        adds_.push_back({total_, amount, post, std::move(carried)});
        total_ += amount;
        if (adds_.size() > 2 * kRemembered) forget();
        return broken;
    }

    // False if the adds so far can reach its value without that put. Later ones are judged as they come, so it does not
    // matter which sender was first in this run.
    bool rely(Reliance one) {
        const Origin& put = *one.use.earlier.origin;
        if (adds_.empty() || (adds_.front().before && put.number < adds_.front().post)) return true;  // its signal may be forgotten
        for (const Reliance& other : reliances_)
            if (other.use.earlier.origin.get() == &put && other.value == one.value) return true;
        one.without = total_;
        for (auto add = adds_.rbegin(); add != adds_.rend() && add->post >= put.number; ++add)
            if (put.has_finished(add->carried)) one.without -= add->amount;
        if (reliances_.size() == kRememberedReliances) reliances_.pop_front();
        return reliances_.emplace_back(std::move(one)).is_sound();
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
    void clear() { joined_ = {{0, at(~uint64_t(0))}}, adds_.clear(), reliances_.clear(), total_ = 0; }

private:
    static constexpr size_t kRemembered = 4096;  // a waiter that is further behind counts as having seen the older ones
    static constexpr size_t kRememberedReliances = 32;

    struct Add {
        uint64_t before;  // the sum of the earlier ones
        uint64_t amount, post;
        Clock carried;
    };

    void forget() {
        joined_ = {{0, at(adds_[kRemembered].before)}};
        adds_.erase(adds_.begin(), adds_.begin() + kRemembered);
    }

    uint64_t total_ = 0;
    std::deque<Add> adds_;
    std::deque<Reliance> reliances_;
    std::map<size_t, Clock> joined_{{0, {}}};  // of the first so many
};

}  // namespace gpunetio::cpu::check

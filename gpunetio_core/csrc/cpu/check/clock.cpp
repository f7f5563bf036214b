#include "clock.hpp"

#include <algorithm>
#include <cstring>

namespace gpunetio::cpu::check {

namespace {

bool comes_first(const Moment& a, const Moment& b) { return a.actor() != b.actor() ? a.actor() < b.actor() : a.time > b.time; }

// A stream's entry sorts before its blocks', and a block's before its threads'.
std::vector<Moment> without_covered(std::vector<Moment> sorted) {
    Moment stream{}, block{}, last{};
    auto is_covered = [&](const Moment& one) {
        const bool is_in_stream = one.realm == stream.realm && one.stream == stream.stream;
        const bool is_in_block = block.actor() == Moment{one.realm, one.stream, one.launch, one.block, 0, 0}.actor();
        if (one.actor() == last.actor() || (is_in_stream && one.launch <= stream.time) || (is_in_block && one.time <= block.time))
            return true;
        last = one;
        if (!one.thread) (one.launch ? block : stream) = one;
        return false;
    };
    size_t kept = 0;
    for (const Moment& one : sorted)
        if (!is_covered(one)) sorted[kept++] = one;
    sorted.resize(kept);
    return sorted;
}

bool are_equal(const std::vector<Moment>& a, const std::vector<Moment>& b) {
    return a.size() == b.size() && !memcmp(a.data(), b.data(), a.size() * sizeof(Moment));
}

}  // namespace

Clock::Clock(std::vector<Moment> entries) {
    std::sort(entries.begin(), entries.end(), comes_first);
    if (!entries.empty()) entries_ = std::make_shared<const std::vector<Moment>>(without_covered(std::move(entries)));
}

// By halves, since the clocks of a block's threads mostly repeat each other.
Clock Clock::join(std::vector<Clock> clocks) {
    for (size_t step = 1; step < clocks.size(); step *= 2)
        for (size_t at = 0; at + step < clocks.size(); at += 2 * step) clocks[at] |= clocks[at + step];
    return clocks.empty() ? Clock() : clocks[0];
}

Clock& Clock::operator|=(const Clock& other) {
    if (!other.entries_ || is(other)) return *this;
    if (!entries_) return *this = other;
    std::vector<Moment> both(entries_->size() + other.entries_->size());
    std::merge(entries_->begin(), entries_->end(), other.entries_->begin(), other.entries_->end(), both.begin(), comes_first);
    both = without_covered(std::move(both));
    if (are_equal(both, *other.entries_)) entries_ = other.entries_;
    else if (!are_equal(both, *entries_)) entries_ = std::make_shared<const std::vector<Moment>>(both);
    return *this;
}

bool Clock::covers_launch(const Moment& moment, uint32_t realm) const {
    return time_of({realm, moment.stream, 0, 0, 0, 0}) >= moment.launch;
}

bool Clock::covers(const Moment& moment, uint32_t realm) const {
    return covers_launch(moment, realm) || time_of({realm, moment.stream, moment.launch, moment.block, 0, 0}) >= moment.time ||
           time_of({realm, moment.stream, moment.launch, moment.block, moment.thread, 0}) >= moment.time;
}

const std::vector<Moment>& Clock::entries() const {
    static const std::vector<Moment>& none = *new std::vector<Moment>;
    return entries_ ? *entries_ : none;
}

uint32_t Clock::time_of(const Moment& actor) const {
    const std::vector<Moment>& all = entries();
    const auto found = std::lower_bound(all.begin(), all.end(), actor, [](auto& a, auto& b) { return a.actor() < b.actor(); });
    return found != all.end() && found->actor() == actor.actor() ? found->time : 0;
}

}  // namespace gpunetio::cpu::check

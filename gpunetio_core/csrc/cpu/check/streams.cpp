#include "streams.hpp"

#include "../../native.h"
#include "checker.hpp"

namespace gpunetio::cpu::check {

namespace {

template <class Act>
void if_on(Act act) {
    if (!Checker::is_on) return;
    std::lock_guard lock(Checker::get().mutex);
    act(Checker::get());
}

}  // namespace

Clock StreamOrder::of_host() {
    Clock known;
    if_on([&](Checker& checker) { known = checker.host; });
    return known;
}

void StreamOrder::tell_host(const Clock& known) {
    if_on([&](Checker& checker) { checker.learn(checker.host, known); });
}

void StreamOrder::begin(uint64_t item, const Clock& enqueued, LaunchOrder* launch) {
    if_on([&](Checker& checker) {
        if (!number_) number_ = ++checker.streams;
        known_ |= enqueued;
        if (launch) launch->moment = {0, number_, uint32_t(item), 0, 0, 0}, launch->start = known_;
    });
}

void StreamOrder::follow(const StreamOrder& other, uint64_t item) {
    if_on([&](Checker&) { known_ |= other.at_end_of(item); });
}

void StreamOrder::end(uint64_t item, LaunchOrder* launch) {
    if_on([&](Checker& checker) {
        if (launch && !launch->block_ends.empty()) {
            known_ |= Clock::join(std::move(launch->block_ends));
            known_ |= Clock({{0, number_, 0, 0, 0, uint32_t(item)}});
            for (const auto& post : launch->posts) {
                post->ended_with_launch = post->has_finished(known_);
                post->queue->open.erase({number_, uint32_t(item)});
            }
            for (const auto& post : launch->posts)
                if (!post->ended_with_launch) post->queue->open.insert({number_, uint32_t(item)});
            known_ = checker.tidied(known_);
            checker.learn(checker.ended, known_);
        }
        ends_[item] = known_;
        if (ends_.size() > kRememberedEnds) ends_.erase(ends_.begin());
    });
}

Clock StreamOrder::end_of(uint64_t item) const {
    Clock known;
    if_on([&](Checker&) { known = at_end_of(item); });
    return known;
}

Clock StreamOrder::at_end_of(uint64_t item) const {
    const auto found = ends_.lower_bound(item);
    return item && found != ends_.end() ? found->second : Clock();
}

}  // namespace gpunetio::cpu::check

using namespace gpunetio::cpu::check;

void gpunetio_check_host_saw_ends() {
    if_on([](Checker& checker) { checker.learn(checker.host, checker.ended); });
}

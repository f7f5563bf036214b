// Steps among at most eight members on one host. They write the words of steps.cuh with far fewer instructions, which
// is what a short call's time consists of. Whatever is unusual they leave to await_slowly.
#pragma once

#include <gpunetio/team/steps.cuh>

namespace gpunetio::teams::few {

constexpr unsigned kRanks = GPUNETIO_TEAM_FEW_RANKS;

// Whether a queue works, by one load. Word from the host, such as an abort, takes the slow way now and then.
GPUNETIO_DEVICE bool is_up(uint64_t queue, bool is_own) {
    constexpr uint64_t kOverdueNs = 10 * detail::kRelayIntervalNs;
    const auto [failure, due] = platform::load_pair(&platform::pointer<const gpunetio_state>(queue)->failure);
    return !failure & (due != 0) & !(is_own && platform::now_ns() - due + kOverdueNs >= 2 * kOverdueNs);
}

// Whether the block has a thread for each member and lane, as Steps needs.
GPUNETIO_DEVICE bool block_suffices() { return block_share().members >= kRanks * call().lanes; }

// One thread's member and lane. The block's last threads have its own lanes, and the next the others, for their votes.
// It is made from the context before the call has its turn, so that little is left to compute afterwards.
class Steps {
public:
    GPUNETIO_DEVICE Steps() {
        const gpunetio_team_layout& layout = context().layout;
        const unsigned index = block_share().members - 1 - block_share().rank, place = index % kRanks, lanes = call().lanes;
        const unsigned ahead = call().first_lane + index / kRanks, word = GPUNETIO_TEAM_WORD_LANES + 8 * (ahead < lanes ? ahead : ahead - lanes);
        hears_ = place < layout.count && index / kRanks < lanes, tells_ = hears_ && index / kRanks < call().own_lanes;
        to_ = platform::pointer<uint64_t>(layout.routes[place].words) + word, from_ = word_from(place, word);
        queue_ = layout.routes[place].queue, is_own_ = place == layout.place, on_one_gpu_ = layout.on_one_gpu;
    }

    // Once the kernel ahead has ended.
    GPUNETIO_DEVICE void check_link() { is_up_ = !tells_ || is_up(queue_, is_own_); }

    GPUNETIO_DEVICE void begin(uint64_t number) { number_ = number, to_ += 4 * (number % 2), from_ += 4 * (number % 2); }

    // Posts the first step, and says whether this thread's counterpart soon makes the very same call.
    GPUNETIO_DEVICE bool greet(bool releases) const {
        if (!tells_) return true;
        const uint64_t signature = call().signature, identity = call().identity, hash = Note::hash(number_, signature, identity);
        if (releases) release();
        platform::store_pair_system(to_, {signature, identity});
        platform::store<platform::system>(to_ + 2, hash);
        return is_up_ && poll(from_ + 2, [&](uint64_t theirs) { return theirs == hash; });
    }

    GPUNETIO_DEVICE void post(unsigned step, bool releases) const {
        if (tells_ && releases) release();
        if (tells_) platform::store<platform::system>(to_ + 3, number_ << 16 | step);
    }

    GPUNETIO_DEVICE bool reach_soon(unsigned step) const {
        return !tells_ || poll(from_ + 3, [&](uint64_t word) {
            const uint64_t theirs = word ^ number_ << 16;
            return theirs == step || theirs == step_after(step) || theirs == kVote;
        });
    }

    GPUNETIO_DEVICE void acquire() const {
        if (tells_) platform::fence_acquire<platform::system>();  // what that member wrote before its step
    }

    // Of all lanes.
    GPUNETIO_DEVICE bool votes_come_soon() const {
        return !hears_ || poll(from_ + 3, [&](uint64_t theirs) { return theirs == (number_ << 16 | kVote); });
    }

private:
    GPUNETIO_DEVICE void release() const {  // as Context::release
        if (on_one_gpu_) platform::fence<platform::gpu>();
        else platform::fence<platform::system>();
    }

    template <class Holds>
    static GPUNETIO_DEVICE bool poll(const uint64_t* word, Holds holds) {
#pragma unroll 1
        for (unsigned polls = 0; polls < kQuickPolls; ++polls)
            if (holds(platform::load<platform::system>(word))) return true;
        return false;
    }

    uint64_t* to_;
    const uint64_t* from_;
    uint64_t queue_, number_;
    bool hears_, tells_, is_own_, on_one_gpu_, is_up_;
};

}  // namespace gpunetio::teams::few

// Random clocks against their definition: a join covers exactly what one of its parts' entries does.
#include <cstdio>
#include <random>

#include "cpu/check/clock.hpp"

using namespace gpunetio::cpu::check;

static bool entry_covers(const Moment& entry, const Moment& moment) {
    if (entry.realm != moment.realm || entry.stream != moment.stream) return false;
    if (!entry.launch) return moment.launch <= entry.time;
    const bool is_theirs = entry.launch == moment.launch && entry.block == moment.block && (!entry.thread || entry.thread == moment.thread);
    return is_theirs && moment.time <= entry.time;
}

int main() {
    std::mt19937 random(1);
    auto pick = [&](uint32_t most) { return uint32_t(1 + random() % most); };
    auto any_moment = [&] { return Moment{pick(2) - 1, pick(2), pick(4), pick(2), pick(3), pick(4)}; };
    unsigned covered = 0, asked = 0;
    for (int trial = 0; trial < 2000; ++trial) {
        std::vector<Moment> all;
        std::vector<Clock> parts;
        for (uint32_t part = pick(6); part--;) {
            std::vector<Moment> entries(pick(9) - 1);
            for (Moment& entry : entries) {
                entry = any_moment();
                if (pick(3) == 1) entry.thread = 0;
                if (pick(9) == 1) entry.launch = entry.block = entry.thread = 0;
                all.push_back(entry);
            }
            parts.emplace_back(entries);
        }
        const Clock joined = Clock::join(parts);
        for (int question = 0; question < 50; ++question, ++asked) {
            const Moment moment = any_moment();
            bool expected = false;
            for (const Moment& entry : all) expected |= entry_covers(entry, moment);
            if (joined.covers(moment, moment.realm) != expected) return printf("wrong in trial %d\n", trial), 1;
            covered += expected;
        }
    }
    printf("%u %u\n", covered, asked);
}

// For each line of each buffer, the accesses that a later one might race with.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "rules.hpp"

namespace gpunetio::cpu::check {

struct Buffer {
    uint64_t address, bytes;
    uint64_t guard_bytes;  // after it, which belong to nothing else
    uint64_t device;
    std::string name;
};

struct Race {
    Access earlier;
    uint64_t address;
};

class Shadow {
public:
    // Buffers may overlap, as when two devices register one array.
    void add(uint64_t id, Buffer buffer);
    void remove(uint64_t id);

    // The buffer that holds this address, or whose guard does.
    const Buffer* find(uint64_t address) const;

    // The first race, if any. All but the host's accesses are kept. `signalled` gets the puts that the access would race
    // with but for a signal.
    std::optional<Race> visit(uint64_t address, uint64_t bytes, const Access& access, const Clock& known, std::vector<Race>* signalled = nullptr);

private:
    static constexpr uint64_t kLineBytes = 64;
    static constexpr size_t kMostInLine = 96;  // beyond that the oldest goes, and a race with it alone is missed

    struct Record {
        uint64_t mask;  // a bit for each byte
        Access access;
    };

    void index();

    std::map<uint64_t, Buffer> buffers_;
    std::map<uint64_t, const Buffer*> by_end_;  // of its guard; a buffer that lies within another is left out
    std::unordered_map<uint64_t, std::vector<Record>> lines_;
};

}  // namespace gpunetio::cpu::check

#include "shadow.hpp"

#include <algorithm>

namespace gpunetio::cpu::check {

void Shadow::add(uint64_t id, Buffer buffer) {
    buffers_[id] = std::move(buffer);
    index();
}

void Shadow::remove(uint64_t id) {
    const auto gone = buffers_.extract(id);
    index();
    if (!gone) return;
    const uint64_t begin = gone.mapped().address, end = begin + gone.mapped().bytes;
    for (uint64_t line = begin / kLineBytes; line * kLineBytes < end; ++line) {
        const auto found = lines_.find(line);
        if (found == lines_.end()) continue;
        uint64_t still_held = 0;
        const Buffer* next = by_end_.upper_bound(line * kLineBytes) == by_end_.end() ? nullptr : by_end_.upper_bound(line * kLineBytes)->second;
        if (next && next->address < (line + 1) * kLineBytes)
            for (uint64_t byte = 0; byte < kLineBytes; ++byte) still_held |= uint64_t(find(line * kLineBytes + byte) != nullptr) << byte;
        for (Record& record : found->second) record.mask &= still_held;
        if (!still_held) lines_.erase(found);
    }
}

void Shadow::index() {
    std::vector<const Buffer*> all;
    for (const auto& [id, buffer] : buffers_) all.push_back(&buffer);
    auto end = [](const Buffer* buffer) { return buffer->address + buffer->bytes + buffer->guard_bytes; };
    std::stable_sort(all.begin(), all.end(), [&](auto a, auto b) { return a->address != b->address ? a->address < b->address : end(a) > end(b); });
    by_end_.clear();
    for (const Buffer* buffer : all)
        if (by_end_.empty() || end(buffer) > by_end_.rbegin()->first) by_end_.emplace_hint(by_end_.end(), end(buffer), buffer);
}

const Buffer* Shadow::find(uint64_t address) const {
    const auto found = by_end_.upper_bound(address);
    return found != by_end_.end() && found->second->address <= address ? found->second : nullptr;
}

std::optional<Race> Shadow::visit(uint64_t address, uint64_t bytes, const Access& access, const Clock& known, std::vector<Race>* signalled) {
    std::optional<Race> race;
    for (uint64_t at = address, end = address + bytes, count; at < end; at += count) {
        count = std::min(end - at, kLineBytes - at % kLineBytes);
        const uint64_t mask = ~uint64_t(0) >> (kLineBytes - count) << at % kLineBytes;
        if (!access.origin && !lines_.count(at / kLineBytes)) continue;
        std::vector<Record>& records = lines_[at / kLineBytes];
        bool is_kept = !access.origin;
        for (Record& record : records) {
            const Access& earlier = record.access;
            if (earlier.origin == access.origin && earlier.role == access.role) record.mask |= mask, is_kept = true;
            if (earlier.origin == access.origin || !(record.mask & mask)) continue;
            const bool conflicts = conflict(earlier, access), replaces = access.origin && stands_for(access, earlier);
            if (!conflicts && !replaces) continue;
            const bool is_same_thread = !earlier.is_post() && earlier.origin->moment.actor() == access.origin->moment.actor();
            const uint64_t first = at - at % kLineBytes + __builtin_ctzll(record.mask & mask);
            if (signalled && conflicts && (signalled->empty() || signalled->back().earlier.origin != earlier.origin) &&
                earlier.origin->has_only_landed(known) && access.origin->queue != earlier.origin->queue)
                signalled->push_back({earlier, first});
            if (is_same_thread || is_ordered(earlier, access, known)) record.mask &= replaces ? ~mask : ~uint64_t(0);
            else if (conflicts && !race) race = {earlier, first};
        }
        records.erase(std::remove_if(records.begin(), records.end(), [](const Record& record) { return !record.mask; }), records.end());
        if (is_kept) continue;
        if (records.size() == kMostInLine) {
            const auto alike = std::find_if(records.begin(), records.end(), [&](const Record& record) {
                return record.access.role == access.role && record.access.is_post() == access.is_post();
            });
            records.erase(alike == records.end() ? records.begin() : alike);
        }
        records.push_back({mask, access});
    }
    return race;
}

}  // namespace gpunetio::cpu::check

// Registered memory, and the checks on each access to it.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "card.hpp"

namespace card {

// Refuses what the kernel could not pin. That includes GPU memory, whose addresses the CPU may not touch.
void pin(uint64_t address, uint64_t length, bool writable) {
    FILE* maps = fopen("/proc/self/maps", "re");
    require(maps, errno, "/proc/self/maps cannot be read");
    uint64_t end = address + length;
    unsigned long from, to;
    char mode[5];
    while (address < end && fscanf(maps, "%lx-%lx %4s%*[^\n]", &from, &to, mode) == 3)
        if (from <= address && address < to && mode[0] == 'r' && (!writable || mode[1] == 'w')) address = to;
    fclose(maps);
    require(address >= end, EFAULT, "the pages cannot be pinned");
}

static void check_limit(const Region& added) {
    std::string limit = knob("MEMORY_LIMIT");
    if (limit.empty()) return;
    auto pinned = [](const Region& region) {
        return region.on_gpu ? 0 : (region.address % PAGE + region.length + PAGE - 1) / PAGE * PAGE;
    };
    uint64_t total = pinned(added);
    for (auto& [key, region] : the().regions) total += pinned(region);
    for (auto& [number, umem] : the().umems) total += pinned(umem);
    require(total <= strtoull(limit.c_str(), nullptr, 0), ENOMEM, "past the locked-memory limit");
}

void pin_region(Region& region, bool dmabuf, Line& line) {
    region.on_gpu = is_gpu_memory(region.address);
    line("address", region.address)("iova", region.iova)("length", region.length)("access", region.access);
    bool pretended = is_pretended(region.address);
    line("gpu", region.on_gpu || pretended)("relaxed_ordering",
                                            bool(region.access & IB_UVERBS_ACCESS_RELAXED_ORDERING));
    bool writable = region.access & IB_UVERBS_ACCESS_LOCAL_WRITE;
    bool written = region.access & (IB_UVERBS_ACCESS_REMOTE_WRITE | IB_UVERBS_ACCESS_REMOTE_ATOMIC);
    require(writable || !written, EINVAL, "remote writes need local write access");
    require(!(region.access & IB_UVERBS_ACCESS_ON_DEMAND), EOPNOTSUPP, "no paging on demand");
    require(region.length && region.address + region.length > region.address, EINVAL, "a bad length");
    require(region.address % PAGE == region.iova % PAGE, EINVAL, "address and iova differ within the page");
    require(!(region.on_gpu || pretended) || dmabuf || knob("PEER_MEMORY") != "0", EFAULT, "no peer-memory module");
    if (region.on_gpu) {
        prepare_gpu(region.address);
    } else {
        check_limit(region);
        pin(region.address, region.length, writable);
    }
}

uint32_t add_region(Region region, bool dmabuf, Line& line) {
    pin_region(region, dmabuf, line);
    find(the().domains, region.domain, *region.context);
    // Keys are far apart, so that one that is slightly wrong names nothing.
    uint32_t key = (the().next_handle++ + 1) << 8 | 0x5a;
    the().regions[key] = region;
    line("key", key);
    return key;
}

const Region* permitted(const QueuePair& qp, uint32_t key, uint64_t iova, uint64_t length, uint32_t access) {
    auto found = the().regions.find(key);
    if (found == the().regions.end()) return nullptr;
    const Region& region = found->second;
    bool within = iova >= region.iova && length <= region.length && iova - region.iova <= region.length - length;
    return within && region.domain == qp.domain && (region.access & access) == access ? &region : nullptr;
}

bool permitted(const QueuePair& qp, const std::vector<Segment>& segments, uint32_t access) {
    return std::all_of(segments.begin(), segments.end(), [&](const Segment& segment) {
        return permitted(qp, segment.key, segment.address, segment.length, access);
    });
}

void read_region(const Region& region, uint64_t iova, void* to, size_t length) {
    uint64_t from = region.address + (iova - region.iova);
    if (region.on_gpu) start_read(to, from, length);
    else memcpy(to, reinterpret_cast<void*>(from), length);
}

uint32_t read_record(Record record) {
    uint32_t word;
    if (record.on_gpu) finish_copies(), start_read(&word, reinterpret_cast<uint64_t>(record.words), 4), finish_reads();
    else word = __atomic_load_n(record.words, __ATOMIC_ACQUIRE);
    return be32toh(word);
}

// From GPU memory, all entries up to `end` are read with the one at `index`.
static void read_entry(const QueuePair& qp, Fetched& ahead, const uint8_t* ring, uint32_t count, uint32_t bytes,
                       uint32_t index, uint32_t end, uint8_t* to) {
    if (!qp.entries_on_gpu) return void(memcpy(to, ring + index % count * bytes, bytes));
    if (index - ahead.first >= ahead.entries.size() / bytes) {
        ahead = {index, Bytes((end - index) * bytes)};
        for (uint32_t at = index; at != end; at++)
            start_read(&ahead.entries[(at - index) * bytes], uint64_t(ring + at % count * bytes), bytes);
        finish_reads();
    }
    memcpy(to, &ahead.entries[(index - ahead.first) * bytes], bytes);
}

void read_send_block(const QueuePair& qp, uint32_t index, uint8_t* to) {
    read_entry(qp, qp.sends, qp.send_ring, qp.send_blocks, BLOCK, index, qp.rung, to);
}

void read_receive(const QueuePair& qp, uint8_t* to) {
    uint32_t bytes = 1 << qp.receive_shift;
    read_entry(qp, qp.receives, qp.receive_ring, qp.receive_count, bytes, qp.received, qp.receives_recorded, to);
}

// A record in GPU memory is read only when the receives that it last showed are used up.
uint16_t posted_receives(QueuePair& qp) {
    if (qp.receive_count && (!qp.record.on_gpu || qp.receives_recorded == qp.received))
        qp.receives_recorded = qp.received + uint16_t(read_record(qp.record) - qp.received);
    return qp.receives_recorded - qp.received;
}

// memcpy may store a word twice, and so undo what its reader has stored in between.
template <class Word>
static void store_once(uint64_t to, const void* from) {
    Word word;
    memcpy(&word, from, sizeof word);
    __atomic_store_n(reinterpret_cast<Word*>(to), word, __ATOMIC_RELEASE);
}

void write_region(const Region& region, uint64_t iova, const void* from, size_t length) {
    uint64_t to = region.address + (iova - region.iova);
    if (region.on_gpu) return start_write(to, from, length);
    finish_copies();
    if (length == 8 && to % 8 == 0) store_once<uint64_t>(to, from);
    else if (length == 4 && to % 4 == 0) store_once<uint32_t>(to, from);
    else memcpy(reinterpret_cast<void*>(to), from, length);
}

template <class Copy>
static bool walk(const QueuePair& qp, const std::vector<Segment>& segments, uint32_t access, uint32_t skip,
                 uint32_t length, Copy copy) {
    uint32_t done = 0;
    for (const Segment& segment : segments) {
        uint32_t skipped = std::min(skip, segment.length), count = std::min(segment.length - skipped, length - done);
        skip -= skipped;
        if (!count) continue;
        const Region* region = permitted(qp, segment.key, segment.address + skipped, count, access);
        if (!region) return false;
        copy(*region, segment.address + skipped, done, count);
        done += count;
    }
    return done == length;
}

bool gather(const QueuePair& qp, const std::vector<Segment>& segments, uint32_t offset, uint8_t* to, uint32_t length) {
    return walk(qp, segments, 0, offset, length, [&](const Region& region, uint64_t iova, uint32_t at, uint32_t count) {
        read_region(region, iova, to + at, count);
    });
}

bool scatter(const QueuePair& qp, const std::vector<Segment>& segments, uint32_t offset, const uint8_t* from,
             uint32_t length) {
    return walk(qp, segments, IB_UVERBS_ACCESS_LOCAL_WRITE, offset, length,
                [&](const Region& region, uint64_t iova, uint32_t at, uint32_t count) {
                    write_region(region, iova, from + at, count);
                });
}

}  // namespace card

// Gathers the fragments of IP datagrams: to give each datagram whole, or to give a port's fragments as they are.
#pragma once

#include <gpunetio/eth/filter.h>

#include <array>
#include <deque>
#include <list>
#include <map>
#include <vector>

#include "pcap/links.hpp"

namespace gpunetio::eth::pcap {

inline bool is_fragment(const Layers& layers) {
    return layers.ip_version && (layers.more_fragments || (!layers.transport && layers.protocol));
}

struct Copy {
    std::vector<uint8_t> data;
    uint32_t wire_bytes;
    uint64_t time;
};

class Fragments {
public:
    Fragments(const gpunetio_eth_filter& filter, bool reassembles) : filter_(filter), reassembles_(reassembles) {}

    // Takes a fragment that the filter has passed but for its port. What it makes ready is in `ready()`.
    void add(const Frame& frame, const Layers& layers, uint32_t interface);
    // At the file's end.
    void give_up();

    std::deque<Copy>& ready() { return ready_; }
    uint64_t incomplete() const { return incomplete_; }

private:
    using Key = std::array<uint8_t, 44>;

    // Where a fragment's bytes lie in its frame, and where they belong in its datagram.
    struct Part {
        uint32_t start, bytes, offset;
        uint32_t header, next_header;  // of IPv6: its fragment header, and the byte that names it
    };
    struct Held {
        Copy frame;
        Part part;
    };
    struct Datagram {
        Key key;
        uint64_t first_number, first_time;
        enum { kUnknown, kWanted, kUnwanted } port = kUnknown;
        std::list<Held> held;                  // in the order of the file
        std::map<uint32_t, const Held*> parts;  // by offset; null unless it is held
        uint32_t bytes_seen = 0, length = 0;   // the latter once the last fragment has come
    };
    using Place = std::list<Datagram>::iterator;

    static bool locate(const Frame& frame, const Layers& layers, uint32_t interface, Part& part, Key& key);
    Place find(const Key& key, uint64_t time);
    bool conflicts(const Datagram& datagram, const Frame& frame, const Part& part, bool is_last) const;
    bool reassemble(const Datagram& datagram, uint64_t time);
    void release(Datagram& datagram);
    void forget(Place place);

    const gpunetio_eth_filter& filter_;
    const bool reassembles_;
    std::list<Datagram> datagrams_;  // oldest first
    std::map<Key, Place> places_;
    std::deque<Copy> ready_;
    uint64_t number_ = 0, held_bytes_ = 0, incomplete_ = 0;
};

}  // namespace gpunetio::eth::pcap

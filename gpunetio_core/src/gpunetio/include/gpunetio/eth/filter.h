// Which frames a receiver's filter takes. Like a NIC, it looks at the fields and not at whether the lengths agree.
#pragma once

#include <gpunetio/eth/layers.h>

namespace gpunetio::eth {

namespace detail {

GPUNETIO_ANYWHERE bool is_below(const gpunetio_eth_key& one, const gpunetio_eth_key& other) {
    for (int i = 0; i < 2; ++i)
        if (one.words[i] != other.words[i]) return one.words[i] < other.words[i];
    return one.words[2] < other.words[2];
}

GPUNETIO_ANYWHERE gpunetio_eth_key key_of(const uint8_t* address, uint32_t bytes, uint64_t version = 0) {
    uint64_t high = 0, low = 0;
    for (uint32_t i = 0; i < bytes; ++i) high = high << 8 | low >> 56, low = low << 8 | address[i];
    return {{version, high, low}};
}

GPUNETIO_ANYWHERE bool has_key(const gpunetio_eth_filter& filter, gpunetio_eth_field field, gpunetio_eth_key key) {
    const auto* ranges = reinterpret_cast<const gpunetio_eth_range*>(&filter + 1);
    for (uint32_t low = filter.starts[field], high = filter.starts[field + 1]; low < high;) {
        const uint32_t middle = (low + high) / 2;
        if (is_below(key, ranges[middle].first)) high = middle;
        else if (is_below(ranges[middle].last, key)) low = middle + 1;
        else return true;
    }
    return false;
}

}  // namespace detail

GPUNETIO_ANYWHERE bool is_set(const gpunetio_eth_filter& filter, gpunetio_eth_field field) {
    return filter.starts[field] != filter.starts[field + 1];
}

// All that each fragment of a datagram has.
GPUNETIO_ANYWHERE bool matches_but_for_port(const gpunetio_eth_filter& filter, const uint8_t* frame, uint32_t size,
                                            const Layers& layers) {
    using namespace detail;
    constexpr uint32_t kMacBytes = 6;
    auto number = [&](gpunetio_eth_field field, uint64_t value) {
        return !is_set(filter, field) || has_key(filter, field, {{0, 0, value}});
    };
    auto address = [&](gpunetio_eth_field field, uint32_t at) {
        return !is_set(filter, field) ||
               (layers.ip_version && has_key(filter, field, key_of(frame + at, layers.address_bytes(), layers.ip_version)));
    };
    auto mac = [&](gpunetio_eth_field field, uint32_t at) {
        return !is_set(filter, field) ||
               (size >= GPUNETIO_ETH_HEADER_BYTES && has_key(filter, field, key_of(frame + at, kMacBytes)));
    };
    return number(GPUNETIO_ETH_VLAN, layers.vlan) && number(GPUNETIO_ETH_ETHERTYPE, layers.ethertype) &&
           address(GPUNETIO_ETH_GROUP, layers.destination_address()) && address(GPUNETIO_ETH_SOURCE, layers.source_address()) &&
           mac(GPUNETIO_ETH_MAC, 0) && mac(GPUNETIO_ETH_SOURCE_MAC, kMacBytes);
}

// A later fragment has no port. It belongs with its datagram's first, which a driver must remember.
GPUNETIO_ANYWHERE bool matches_port(const gpunetio_eth_filter& filter, const uint8_t* frame, uint32_t size,
                                    const Layers& layers) {
    return !is_set(filter, GPUNETIO_ETH_UDP_PORT) ||
           (has_udp_header(layers, size) &&
            detail::has_key(filter, GPUNETIO_ETH_UDP_PORT, {{0, 0, detail::be16(frame + layers.transport + 2)}}));
}

GPUNETIO_ANYWHERE bool matches(const gpunetio_eth_filter& filter, const uint8_t* frame, uint32_t size) {
    if (!filter.starts[GPUNETIO_ETH_FIELDS]) return true;
    const Layers layers = find_layers(frame, size, size);
    return matches_port(filter, frame, size, layers) && matches_but_for_port(filter, frame, size, layers);
}

}  // namespace gpunetio::eth

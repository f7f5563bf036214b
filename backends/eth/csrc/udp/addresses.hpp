#pragma once

#include <netinet/in.h>

#include <algorithm>
#include <cstdint>

#include "udp/api.h"

namespace gpunetio::eth::udp {

using Socket = gpunetio_eth_udp_socket;

constexpr uint32_t kMappedPrefix = 12;  // an IPv6 socket spells an IPv4 address ::ffff:a.b.c.d

union SocketAddress {
    sockaddr_in v4;
    sockaddr_in6 v6;
};

inline bool is_unspecified(const uint8_t* address, uint32_t bytes) {
    return std::all_of(address, address + bytes, [](uint8_t byte) { return !byte; });
}

inline bool has_every_address(const Socket& socket) { return is_unspecified(socket.address, sizeof socket.address); }

}  // namespace gpunetio::eth::udp

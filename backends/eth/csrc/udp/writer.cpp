// Strips frames down to their UDP payloads, and sends each to the URL or, as a reply, to its own destination.
#include <gpunetio/eth/layers.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

#include "udp/addresses.hpp"

namespace gpunetio::eth::udp {
namespace {

constexpr uint32_t kBatch = 64;

struct Datagram {
    const Socket* socket;
    iovec payload;
    SocketAddress to;
    alignas(cmsghdr) uint8_t control[CMSG_SPACE(sizeof(in6_pktinfo))];
};

in6_addr as_ipv6(const uint8_t* address, uint32_t bytes) {
    in6_addr result = {};
    result.s6_addr[kMappedPrefix - 2] = result.s6_addr[kMappedPrefix - 1] = 0xff;
    memcpy(result.s6_addr + sizeof result - bytes, address, bytes);
    return result;
}

socklen_t set_destination(Datagram& datagram, const uint8_t* address, uint32_t bytes, uint16_t port) {
    if (datagram.socket->ipv6) {
        uint32_t zone = __atomic_load_n(&datagram.socket->zone, __ATOMIC_RELAXED);
        datagram.to.v6 = {AF_INET6, htons(port), 0, as_ipv6(address, bytes), zone};
        return sizeof datagram.to.v6;
    }
    datagram.to.v4 = {AF_INET, htons(port)};
    memcpy(&datagram.to.v4.sin_addr, address, sizeof(in_addr));
    return sizeof datagram.to.v4;
}

template <class Value>
void attach(msghdr& message, int level, int type, const Value& value) {
    message.msg_controllen = CMSG_SPACE(sizeof value);
    auto* part = static_cast<cmsghdr*>(message.msg_control);
    part->cmsg_len = CMSG_LEN(sizeof value), part->cmsg_level = level, part->cmsg_type = type;
    memcpy(CMSG_DATA(part), &value, sizeof value);
}

// A client that asked one of this host's addresses ignores an answer from another.
void set_source(Datagram& datagram, msghdr& message, const uint8_t* address, uint32_t bytes) {
    message.msg_control = datagram.control;
    if (datagram.socket->ipv6)
        return attach(message, IPPROTO_IPV6, IPV6_PKTINFO, in6_pktinfo{as_ipv6(address, bytes), 0});
    in_pktinfo source = {};
    memcpy(&source.ipi_spec_dst, address, sizeof(in_addr));
    attach(message, IPPROTO_IP, IP_PKTINFO, source);
}

const Socket* find_listener(const gpunetio_eth_udp_listeners& listeners, uint16_t port, bool ipv6) {
    for (uint32_t i = 0; i < listeners.count; ++i) {
        const Socket* socket = listeners.sockets[i];
        if (socket->port == port && (ipv6 ? socket->ipv6 : socket->ipv4)) return socket;
    }
    return nullptr;
}

// Returns 0, or why the frame cannot be sent.
int prepare(const gpunetio_eth_udp_writer& writer, const gpunetio_eth_departure& departure, Datagram& datagram,
            msghdr& message) {
    auto* frame = reinterpret_cast<uint8_t*>(departure.address);
    Layers layers = find_layers(frame, departure.bytes, departure.bytes);
    if (layers.protocol != kUdp) return GPUNETIO_ETH_UDP_NOT_UDP;
    if (layers.more_fragments || !layers.transport) return GPUNETIO_ETH_UDP_FRAGMENT;
    Extent payload = find_udp_payload(frame, departure.bytes, departure.bytes, layers);
    if (!payload.offset) return GPUNETIO_ETH_UDP_BAD_LENGTH;

    uint16_t from = detail::be16(frame + layers.transport), port = detail::be16(frame + layers.transport + 2);
    datagram.payload = {frame + payload.offset, payload.bytes};
    message = {&datagram.to, 0, &datagram.payload, 1};
    if ((datagram.socket = find_listener(*writer.listeners, from, layers.ip_version == 6))) {
        message.msg_namelen =
            set_destination(datagram, frame + layers.destination_address(), layers.address_bytes(), port);
        if (has_every_address(*datagram.socket))
            set_source(datagram, message, frame + layers.source_address(), layers.address_bytes());
        return 0;
    }
    const Socket& url = *(datagram.socket = &writer.to_url);
    if (!url.port && !port) return GPUNETIO_ETH_UDP_NO_PORT;
    message.msg_namelen = set_destination(datagram, url.address, url.ipv6 ? 16 : 4, url.port ? url.port : port);
    return 0;
}

bool must_wait(int error) { return error == EAGAIN || error == ENOBUFS || error == ENOMEM || error == EINTR; }

bool is_bad_address(int error) {
    return error == EINVAL || error == ENETUNREACH || error == EHOSTUNREACH || error == EADDRNOTAVAIL ||
           error == EACCES || error == EPERM || error == ENODEV;
}

// As a wire's `transmit`, for datagrams that share a socket.
int send_batch(int fd, mmsghdr* messages, uint32_t count, bool are_replies) {
    int sent = sendmmsg(fd, messages, count, MSG_DONTWAIT);
    if (sent < 0 && messages->msg_hdr.msg_control && is_bad_address(errno)) {
        // The frame's source is no address of this host, as after a broadcast, so Linux chooses one.
        messages->msg_hdr.msg_control = nullptr, messages->msg_hdr.msg_controllen = 0;
        sent = sendmmsg(fd, messages, 1, MSG_DONTWAIT);
    }
    if (sent >= 0) return sent;
    if (must_wait(errno)) return 0;
    // A peer chose where a reply goes, and must not be able to stop a server. It is lost, as it would be on a wire.
    return are_replies && is_bad_address(errno) ? 1 : -errno;
}

}  // namespace
}  // namespace gpunetio::eth::udp

int gpunetio_eth_udp_transmit(void* context, const gpunetio_eth_departure* frames, uint32_t count) {
    using namespace gpunetio::eth::udp;
    const auto& writer = *static_cast<const gpunetio_eth_udp_writer*>(context);
    Datagram datagrams[kBatch];
    mmsghdr messages[kBatch];
    uint32_t ready = 0;
    for (; ready < std::min(count, kBatch); ++ready) {
        int code = prepare(writer, frames[ready], datagrams[ready], messages[ready].msg_hdr);
        if (code && !ready) return -code;
        if (code || datagrams[ready].socket != datagrams->socket) break;
    }
    return ready ? send_batch(datagrams->socket->fd, messages, ready, datagrams->socket != &writer.to_url) : 0;
}

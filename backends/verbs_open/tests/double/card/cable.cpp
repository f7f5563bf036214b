// Carries an Ethernet port's frames to and from a real interface.
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "ethernet.hpp"

namespace card {

constexpr int BACKLOG_BYTES = 256 << 20, FRAMES_PER_ROUND = 64;

static auto& cables = *new std::map<Cable*, std::weak_ptr<Cable>>;

// In the network namespace of the thread that sets the queue up. A port with no interface is unplugged.
Cable::Cable(const Context& context, uint32_t port)
    : device(context.device), interface(interface_of(context, port)), port(port) {
    if (interface.empty()) return;
    sockaddr_ll address{AF_PACKET, htobe16(ETH_P_ALL), int(if_nametoindex(interface.c_str()))};
    require(address.sll_ifindex, ENODEV, "the port's interface is not in this network namespace");
    socket = ::socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    require(socket >= 0, errno, "no packet socket for the port's interface");
    auto set = [&](int level, int name, int value) { return !setsockopt(socket, level, name, &value, sizeof value); };
    if (!set(SOL_SOCKET, SO_RCVBUFFORCE, BACKLOG_BYTES)) set(SOL_SOCKET, SO_RCVBUF, BACKLOG_BYTES);
    bool ready = set(SOL_PACKET, PACKET_AUXDATA, 1) && set(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1) &&
                 set(SOL_SOCKET, SO_TIMESTAMPNS, 1) &&
                 !bind(socket, reinterpret_cast<sockaddr*>(&address), sizeof address);
    if (!ready) close(socket);
    require(ready, ENODEV, "the packet socket cannot be set up");
}

Cable::~Cable() {
    cables.erase(this);
    if (socket < 0) return;
    tpacket_stats counts{};
    socklen_t size = sizeof counts;
    getsockopt(socket, SOL_PACKET, PACKET_STATISTICS, &counts, &size);
    if (counts.tp_drops) Line("dropped")("frames", counts.tp_drops).text("why", "the double fell behind").write();
    close(socket);
}

std::shared_ptr<Cable> cable_of(const Context& context, uint32_t port) {
    require(read_port(context, port).ethernet, EINVAL, "the port is not Ethernet");
    for (auto& [cable, shared] : cables)
        if (cable->device == context.device && cable->port == port) return shared.lock();
    auto cable = std::make_shared<Cable>(context, port);
    cables[cable.get()] = cable;
    return cable;
}

// mlx5e leaves room for one tag beyond the MTU.
bool Cable::carries(const Bytes& frame) const {
    ifreq request{};
    interface.copy(request.ifr_name, IFNAMSIZ - 1);
    if (ioctl(socket, SIOCGIFMTU, &request)) return false;
    if (frame.size() <= request.ifr_mtu + ETHERNET_HEADER + VLAN_TAG) return true;
    Line("dropped")("length", frame.size()).text("why", "the frame is larger than the port's MTU").write();
    return false;
}

bool Cable::send(const Bytes& frame) {
    if (!carries(frame) || ::send(socket, frame.data(), frame.size(), 0) >= 0) return true;
    if (errno == EAGAIN) return false;
    Line("dropped")("length", frame.size())("errno", errno).text("why", "the interface refused the frame").write();
    return true;
}

bool Cable::receive(Bytes& frame) {
    static uint8_t buffer[1 << 16];
    alignas(cmsghdr) char notes[CMSG_SPACE(sizeof(tpacket_auxdata)) + CMSG_SPACE(sizeof(timespec))];
    iovec room{buffer, sizeof buffer};
    msghdr message{nullptr, 0, &room, 1, notes, sizeof notes, 0};
    ssize_t count = recvmsg(socket, &message, 0);
    if (count < ssize_t(ETHERNET_HEADER)) return false;
    frame.assign(buffer, buffer + count);
    for (cmsghdr* note = CMSG_FIRSTHDR(&message); note; note = CMSG_NXTHDR(&message, note)) {
        if (note->cmsg_level == SOL_SOCKET) {
            heard = std::max(heard, card_time(*reinterpret_cast<timespec*>(CMSG_DATA(note))));
        } else if (auto& more = *reinterpret_cast<tpacket_auxdata*>(CMSG_DATA(note));
                   more.tp_status & TP_STATUS_VLAN_VALID) {  // Linux has taken the first tag out
            uint8_t tag[VLAN_TAG];
            put32(tag, uint32_t(more.tp_vlan_tpid) << 16 | more.tp_vlan_tci);
            frame.insert(frame.begin() + 12, tag, tag + VLAN_TAG);
        }
    }
    return true;
}

bool take_frames() {
    bool moved = false;
    Bytes frame;
    for (auto& [cable, shared] : cables) {
        for (int turn = 0; turn < FRAMES_PER_ROUND && cable->socket >= 0 && cable->receive(frame); turn++) {
            if (cable->carries(frame)) steer(*cable, frame, std::min(cable->heard, read_clock()), false);
            moved = true;
        }
        if (!cable->out_of_buffer) continue;
        add_to_counter(cable->device, cable->port, "out_of_buffer", cable->out_of_buffer);
        Line("dropped")("frames", cable->out_of_buffer).text("why", "no receive entry").write();
        cable->out_of_buffer = 0;
    }
    return moved;
}

bool has_frames_before(uint64_t time) {
    return std::any_of(cables.begin(), cables.end(), [&](auto& item) {
        pollfd readable{item.first->socket, POLLIN, 0};
        return item.first->heard < time && poll(&readable, 1, 0) > 0 && readable.revents & POLLIN;
    });
}

}  // namespace card

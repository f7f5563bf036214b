// Each process is a station: a datagram socket in the fabric's folder, named by a number.
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>
#include <deque>

#include "wire.hpp"

namespace card {

constexpr uint32_t STATIONS = (1 << 24) / NUMBERS_PER_STATION - 1;

static int folder = -1, listener = -1;
static uint32_t own_station;
static auto& unsent = *new std::map<uint32_t, std::deque<Bytes>>;

// By way of the descriptor, since the folder's own path may be too long for a socket.
static sockaddr_un address_of(uint32_t station) {
    sockaddr_un address{AF_UNIX, {}};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/%u", folder, station);
    return address;
}

// False if the station is gone; errno is EAGAIN if it is only busy.
static bool send_to(uint32_t station, const Bytes& packet) {
    sockaddr_un address = address_of(station);
    errno = 0;
    sendto(listener, packet.data(), packet.size(), MSG_NOSIGNAL, reinterpret_cast<sockaddr*>(&address), sizeof address);
    return !errno || errno == EAGAIN;
}

uint32_t station() { return own_station; }

bool is_listening(uint32_t station) { return send_to(station, {}); }

void join_wire() {
    folder = open(knob("FABRIC").c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC);
    listener = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    for (uint32_t tries = 0; folder >= 0 && tries < STATIONS; tries++) {
        own_station = (getpid() + tries) % STATIONS + 1;
        sockaddr_un address = address_of(own_station);
        if (!is_listening(own_station) && errno == ECONNREFUSED) unlink(address.sun_path);
        if (!bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address)) return;
    }
    close(listener), close(folder);
    throw Refusal{ENODEV, "DOUBLE_FABRIC is not a folder with room for a socket"};
}

void leave_wire() {
    unlink(address_of(own_station).sun_path);
    close(listener), close(folder);
    unsent.clear();
}

static void send_unsent() {
    for (auto& [station, packets] : unsent)
        while (!packets.empty() && !(send_to(station, packets.front()) && errno == EAGAIN)) packets.pop_front();
}

void transmit(uint32_t station, Bytes packet) {
    finish_copies();
    unsent[station].push_back(std::move(packet));
    send_unsent();
}

bool exchange_datagrams() {
    static uint8_t buffer[sizeof(Header) + MAX_PIECES * sizeof(Piece) + DATAGRAM_PAYLOAD];
    send_unsent();
    bool moved = false;
    for (int turn = 0; turn < 64; turn++) {
        ssize_t count = recv(listener, buffer, sizeof buffer, 0);
        if (count < 0) break;
        if (size_t(count) < sizeof(Header)) continue;  // from is_listening
        Bytes packet(buffer, buffer + count);
        Header header = header_of(packet);
        if (header.verdict != Verdict::REQUEST) {
            take_answer(packet);
            moved |= header.pieces;
        } else {
            packet = answer(packet);
            moved |= header_of(packet).pieces;
            transmit(header.from / NUMBERS_PER_STATION, std::move(packet));
        }
    }
    return moved;
}

void await_datagram(uint64_t nanoseconds) {
    pollfd readable{listener, POLLIN, 0};
    timespec limit{0, long(nanoseconds)};
    ppoll(&readable, 1, &limit, nullptr);
}

}  // namespace card

// The fabric. A request is a run of pieces, answered as a whole: by a call within a process, by datagram between two.
#pragma once

#include "card.hpp"

namespace card {

enum class Verdict : uint8_t { REQUEST, DONE, DROPPED, NOT_READY, FAILED };

// A request goes on with each Piece and its payload; an answer, with what the accepted reads and atomics fetched.
struct Header {
    Verdict verdict;  // on the first piece that was not accepted
    Syndrome syndrome;
    uint8_t rnr_timer;
    uint32_t from, to, pieces;
    uint64_t serial;
    Path path;
};

inline Header header_of(const Bytes& packet) {
    Header header;
    memcpy(&header, packet.data(), sizeof header);
    return header;
}

inline uint8_t* extend(Bytes& packet, size_t count) {
    packet.resize(packet.size() + count);
    return packet.data() + packet.size() - count;
}

constexpr uint32_t DATAGRAM_PAYLOAD = 96 << 10, LOCAL_PAYLOAD = 512 << 10, MAX_PIECES = 256;

inline bool is_atomic(uint8_t opcode) { return opcode == COMPARE_SWAP || opcode == FETCH_ADD; }
inline bool fetches(uint8_t opcode) { return opcode == READ || is_atomic(opcode); }
inline uint32_t mtu_bytes(uint8_t code) { return 128u << code; }
inline uint32_t next_psn(const Piece& piece, uint8_t mtu) {
    return (piece.psn + (piece.length ? (piece.length - 1) / mtu_bytes(mtu) + 1 : 1)) & 0xffffff;
}
inline bool link_is_up(const QueuePair& qp) { return qp.context->port_states[qp.attributes.port_num - 1] == 4; }

// wire.cpp
void join_wire();
void leave_wire();
uint32_t station();
bool is_listening(uint32_t station);
void transmit(uint32_t station, Bytes packet);
bool exchange_datagrams();
void await_datagram(uint64_t nanoseconds);

// entries.cpp, requester.cpp, responder.cpp
Work parse_send(const QueuePair&, uint32_t index);
std::vector<Segment> parse_receive(const QueuePair&);
bool advance(QueuePair&);
void take_answer(const Bytes&);
Bytes answer(const Bytes& request);

}  // namespace card

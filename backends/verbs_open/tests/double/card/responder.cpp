// The receiving half of a reliable connection.
#include <algorithm>

#include "wire.hpp"

namespace card {

// Why this queue would never see the request, or the requester never the answer; null if both would.
static const char* obstacle(const QueuePair& qp, const Header& request) {
    const Path &ours = qp.path, &theirs = request.path;
    if (qp.state != RTR && qp.state != RTS) return "the queue is not ready to receive";
    if (!link_is_up(qp)) return "the port is down";
    if (qp.attributes.dest_qp_num != request.from) return "the queue is connected to another";
    if (ours.gid_type != theirs.gid_type) return "the link layers or GID types differ";
    bool lids = ours.source_lid == theirs.destination_lid && ours.destination_lid == theirs.source_lid;
    if (ours.gid_type == IB_UVERBS_GID_TYPE_IB && !lids) return "a wrong LID";
    if (ours.wrong_mac || theirs.wrong_mac) return "a wrong MAC";
    if (ours.global != theirs.global) return "only one end has a global route";
    if (ours.global && (ours.source != theirs.destination || ours.destination != theirs.source)) return "a wrong GID";
    bool partition = ours.pkey & 0x7fff && !((ours.pkey ^ theirs.pkey) & 0x7fff) && (ours.pkey | theirs.pkey) & 0x8000;
    return partition ? nullptr : "the partition keys do not match";
}

namespace {

struct Responder {
    QueuePair& qp;
    const Path& theirs;
    Header& header;
    Bytes& reply;

    Verdict drop(const char* why) {
        Line("dropped")("qpn", qp.number).text("why", why).write();
        return Verdict::DROPPED;
    }

    Verdict refuse(Syndrome syndrome, const char* why) {
        header.syndrome = syndrome;
        fail(qp, why, syndrome == REMOTE_ACCESS ? QP_ACCESS_ERROR : QP_REQUEST_ERROR);
        return Verdict::FAILED;
    }

    // A fault in a receive entry is reported by its completion, with no event.
    Verdict refuse_receive(const Piece& piece, Syndrome ours, Syndrome syndrome, const char* why) {
        header.syndrome = syndrome;
        complete_receive(qp, piece, ours);
        fail(qp, why);
        return Verdict::FAILED;
    }

    Verdict receive(const Piece& piece, const uint8_t* payload) {
        std::vector<Segment> segments = parse_receive(qp);
        uint64_t room = 0;
        for (const Segment& segment : segments) room += segment.length;
        if (piece.total > room) return refuse_receive(piece, LOCAL_LENGTH, REMOTE_REQUEST, "the receive is too short");
        bool in_completion = qp.scatter_to_cqe && piece.total && piece.total <= 32;
        if (!in_completion && !scatter(qp, segments, piece.offset, payload, piece.length))
            return refuse_receive(piece, LOCAL_PROTECTION, REMOTE_OPERATION, "the receive has a bad key or range");
        if (piece.last()) complete_receive(qp, piece, OK, in_completion ? payload : nullptr);
        return Verdict::DONE;
    }

    // As on a card, this is atomic only among the card's own operations.
    void apply_atomic(const Region& region, const Piece& piece) {
        uint64_t old;
        read_region(region, piece.address, &old, 8), finish_reads();
        uint64_t value = piece.opcode == FETCH_ADD ? old + piece.operand : piece.operand;
        if (piece.opcode == FETCH_ADD || old == piece.compare) write_region(region, piece.address, &value, 8);
        memcpy(extend(reply, 8), &old, 8);
    }

    Verdict access_memory(const Piece& piece, const uint8_t* payload) {
        uint32_t access = is_atomic(piece.opcode) ? IB_UVERBS_ACCESS_REMOTE_ATOMIC
                          : piece.opcode == READ  ? IB_UVERBS_ACCESS_REMOTE_READ
                                                  : IB_UVERBS_ACCESS_REMOTE_WRITE;
        if (!(qp.attributes.qp_access_flags & access)) return refuse(REMOTE_ACCESS, "the queue forbids the operation");
        if (fetches(piece.opcode) && !qp.attributes.max_dest_rd_atomic)
            return refuse(REMOTE_REQUEST, "the queue serves no reads or atomics");
        if (is_atomic(piece.opcode) && !qp.atomics) return refuse(REMOTE_REQUEST, "the card has no atomics");
        if (is_atomic(piece.opcode) && piece.address % 8) return refuse(REMOTE_REQUEST, "a misaligned atomic");
        if (piece.total) {  // the key of an empty message is not checked
            const Region* region = permitted(qp, piece.key, piece.address, piece.total, access);
            if (!region) return refuse(REMOTE_ACCESS, "a bad remote key, range or access");
            uint64_t address = piece.address + piece.offset;
            if (is_atomic(piece.opcode)) apply_atomic(*region, piece);
            else if (piece.opcode == READ) read_region(*region, address, extend(reply, piece.length), piece.length);
            else write_region(*region, address, payload, piece.length);
        }
        if (piece.opcode == WRITE_IMM && piece.last()) complete_receive(qp, piece, OK);
        return Verdict::DONE;
    }

    Verdict serve(const Piece& piece, const uint8_t* payload) {
        if (qp.state == ERROR) return drop("the queue has failed");
        if (piece.psn != qp.attributes.rq_psn) return drop("a wrong packet sequence number");
        // A wrong MTU goes unnoticed until a message is long enough.
        if (std::min(piece.total, mtu_bytes(theirs.mtu)) > mtu_bytes(std::min(qp.path.port_mtu, theirs.port_mtu)))
            return drop("the packet is larger than a port's MTU");
        if (qp.path.mtu != theirs.mtu && piece.total > mtu_bytes(std::min(qp.path.mtu, theirs.mtu)))
            return refuse(REMOTE_REQUEST, "the path MTUs differ");
        bool is_send = piece.opcode == SEND || piece.opcode == SEND_IMM;
        if (is_send || (piece.opcode == WRITE_IMM && piece.last())) {
            uint16_t posted = posted_receives(qp);
            header.rnr_timer = qp.attributes.min_rnr_timer;
            if (!posted) return Verdict::NOT_READY;
            if (posted > qp.receive_count) return refuse(REMOTE_OPERATION, "the receive ring overran");
        }
        Verdict verdict = is_send ? receive(piece, payload) : access_memory(piece, payload);
        if (verdict == Verdict::DONE) qp.attributes.rq_psn = next_psn(piece, theirs.mtu);
        return verdict;
    }
};

}  // namespace

Bytes answer(const Bytes& packet) {
    Header request = header_of(packet), header{Verdict::DONE, OK, 0, request.to, request.from, 0, request.serial, {}};
    Bytes reply(sizeof header);
    reply.reserve(sizeof header + LOCAL_PAYLOAD);  // reads are under way as it grows
    auto found = the().qps.find(request.to);
    if (const char* why = found == the().qps.end() ? "no such queue" : obstacle(found->second, request)) {
        Line("dropped")("qpn", request.to).text("why", why).write();
        header.verdict = Verdict::DROPPED;
    }
    const uint8_t* at = packet.data() + sizeof request;
    while (header.verdict == Verdict::DONE && header.pieces < request.pieces) {
        Piece piece;
        memcpy(&piece, at, sizeof piece);
        header.verdict = Responder{found->second, request.path, header, reply}.serve(piece, at + sizeof piece);
        header.pieces += header.verdict == Verdict::DONE;
        at += sizeof piece + (fetches(piece.opcode) ? 0 : piece.length);
    }
    finish_reads();
    memcpy(reply.data(), &header, sizeof header);
    return reply;
}

}  // namespace card

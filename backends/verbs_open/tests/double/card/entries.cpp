// Reads work entries out of the rings, trusting none of their bytes. Layouts: the mlx5_wqe_* structs of mlx5dv.h.
#include "wire.hpp"

namespace card {

constexpr uint32_t UNIT = 16, INLINE = 0x80000000, END_OF_LIST = 0x100;

static Segment data_segment(const uint8_t* at) {
    uint32_t length = big32(at);
    return {length ? length : 0x80000000, big32(at + 4), big64(at + 8)};  // 0 stands for 2 GiB
}

static Syndrome parse_segments(const QueuePair& qp, const uint8_t* at, const uint8_t* end, Work& work) {
    Piece& message = work.message;
    uint8_t opcode = message.opcode;
    bool remote = opcode == WRITE || opcode == WRITE_IMM || fetches(opcode);
    if (!remote && opcode != SEND && opcode != SEND_IMM && opcode != DUMP && opcode != NOP) return LOCAL_OPERATION;
    if (opcode == NOP) return OK;
    if (end - at < UNIT * (remote + is_atomic(opcode))) return LOCAL_OPERATION;
    if (remote) message.address = big64(at), message.key = big32(at + 8), at += UNIT;
    if (is_atomic(opcode)) message.operand = big64(at), message.compare = big64(at + 8), at += UNIT;

    uint64_t total = 0;
    if (at < end && big32(at) & INLINE) {
        total = big32(at) & ~INLINE;
        bool fills_entry = (4 + total + UNIT - 1) / UNIT * UNIT == uint64_t(end - at);
        if (!fills_entry || fetches(opcode) || opcode == DUMP) return LOCAL_OPERATION;
        work.inlined.assign(at + 4, at + 4 + total);
    } else {
        for (; at < end; at += UNIT) total += work.segments.emplace_back(data_segment(at)).length;
    }
    if (total > MAX_MESSAGE || (is_atomic(opcode) && total != 8)) return LOCAL_LENGTH;
    message.total = total;
    if (opcode == DUMP && work.segments.size() != 1) return LOCAL_OPERATION;
    if (fetches(opcode) && !qp.attributes.max_rd_atomic) return LOCAL_OPERATION;
    return permitted(qp, work.segments, fetches(opcode) ? IB_UVERBS_ACCESS_LOCAL_WRITE : 0) ? OK : LOCAL_PROTECTION;
}

Work parse_send(const QueuePair& qp, uint32_t index) {
    uint8_t entry[64 * UNIT];
    auto fetch = [&](uint32_t block) {
        read_entries(qp, qp.send_ring + (index + block) % qp.send_blocks * BLOCK, entry + block * BLOCK, BLOCK);
    };
    fetch(0);
    Work work;
    work.message.opcode = entry[3];
    work.message.immediate = big32(entry + 12);
    work.flags = entry[11];
    uint32_t units = entry[7], blocks = (units + 3) / 4;
    bool belongs_here = big32(entry) >> 8 == (index & 0xffff) && big32(entry + 4) >> 8 == qp.number;
    if (!belongs_here || !units || units > 63 || blocks > qp.rung - index) {
        work.fault = LOCAL_OPERATION;
        return work;
    }
    work.blocks = blocks;
    for (uint32_t block = 1; block < blocks; block++) fetch(block);
    work.fault = parse_segments(qp, entry + UNIT, entry + units * UNIT, work);
    return work;
}

std::vector<Segment> parse_receive(const QueuePair& qp) {
    Bytes entry(size_t(1) << qp.receive_shift);
    read_entries(qp, qp.receive_ring + qp.received % qp.receive_count * entry.size(), entry.data(), entry.size());
    const uint8_t* at = entry.data();
    std::vector<Segment> segments;
    for (const uint8_t* end = at + entry.size(); at < end && big32(at + 4) != END_OF_LIST; at += UNIT)
        segments.push_back(data_segment(at));
    return segments;
}

}  // namespace card

// Reads work entries out of the rings, trusting none of their bytes. Layouts: the mlx5_wqe_* structs of mlx5dv.h.
#include "ethernet.hpp"
#include "wire.hpp"

namespace card {

constexpr uint32_t UNIT = 16, INLINE = 0x80000000, END_OF_LIST = 0x100;
constexpr uint32_t WAIT_ON_TIME = 2;  // the opcode's modifier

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
    if (is_atomic(opcode) && !qp.atomics) return LOCAL_OPERATION;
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
    if (total > qp.max_message || (is_atomic(opcode) && total != 8)) return LOCAL_LENGTH;
    message.total = total;
    if (opcode == DUMP && work.segments.size() != 1) return LOCAL_OPERATION;
    if (fetches(opcode) && !qp.attributes.max_rd_atomic) return LOCAL_OPERATION;
    return permitted(qp, work.segments, fetches(opcode) ? IB_UVERBS_ACCESS_LOCAL_WRITE : 0) ? OK : LOCAL_PROTECTION;
}

// DPDK's struct mlx5_wqe_wseg: a condition, an unused key and address, a time and a mask.
static Syndrome parse_wait(const QueuePair& qp, const uint8_t* at, const uint8_t* end, Piece& wait) {
    if (!qp.waits_on_time || end - at != 2 * UNIT) return LOCAL_OPERATION;
    wait.key = big32(at), wait.operand = big64(at + 16), wait.compare = big64(at + 24);
    bool is_time = !qp.send_cq->real_time || uint32_t(wait.operand) < 1'000'000'000;
    bool is_mask = wait.compare && !(wait.compare & (wait.compare + 1));
    bool is_condition = wait.key == SMALLER || wait.key == CYCLIC_SMALLER;
    return is_condition && !big32(at + 4) && !big64(at + 8) && is_time && is_mask ? OK : LOCAL_OPERATION;
}

// The Ethernet segment ends with the start of the frame, and the rest follows as in any send. No offload is offered.
static Syndrome parse_frame(const QueuePair& qp, const uint8_t* at, const uint8_t* end, Work& work) {
    if (work.message.opcode == NOP) return OK;
    if (work.message.opcode == WAIT) return parse_wait(qp, at, end, work.message);
    if (work.message.opcode != SEND || at == end || big64(at) || big32(at + 8)) return LOCAL_OPERATION;
    uint32_t head = big32(at + 12) >> 16, segment_bytes = (14 + head + UNIT - 1) / UNIT * UNIT;
    if (segment_bytes > end - at) return LOCAL_OPERATION;
    if (Syndrome fault = parse_segments(qp, at + segment_bytes, end, work)) return fault;
    work.inlined.insert(work.inlined.begin(), at + 14, at + 14 + head);
    uint32_t total = work.message.total += head;
    if (total < ETHERNET_HEADER || total > 0xffff) return LOCAL_LENGTH;
    return head < std::min(qp.min_inline, total) ? LOCAL_OPERATION : OK;
}

Work parse_send(const QueuePair& qp, uint32_t index) {
    uint8_t entry[64 * UNIT];
    auto fetch = [&](uint32_t block) { read_send_block(qp, index + block, entry + block * BLOCK); };
    fetch(0);
    Work work;
    work.message.opcode = entry[3];
    work.message.immediate = big32(entry + 12);
    work.flags = entry[11];
    uint32_t units = entry[7], blocks = (units + 3) / 4;
    uint32_t modifier = entry[3] == WAIT ? WAIT_ON_TIME : 0;
    bool belongs_here = big32(entry) >> 8 == (modifier << 16 | (index & 0xffff)) && big32(entry + 4) >> 8 == qp.number;
    if (!belongs_here || !units || units > 63 || blocks > qp.rung - index) {
        work.fault = LOCAL_OPERATION;
        return work;
    }
    work.blocks = blocks;
    for (uint32_t block = 1; block < blocks; block++) fetch(block);
    work.fault = (qp.raw ? parse_frame : parse_segments)(qp, entry + UNIT, entry + units * UNIT, work);
    return work;
}

std::vector<Segment> parse_receive(const QueuePair& qp) {
    Bytes entry(size_t(1) << qp.receive_shift);
    read_receive(qp, entry.data());
    const uint8_t* at = entry.data();
    std::vector<Segment> segments;
    for (const uint8_t* end = at + entry.size(); at < end && big32(at + 4) != END_OF_LIST; at += UNIT)
        segments.push_back(data_segment(at));
    return segments;
}

}  // namespace card

// A raw packet queue at work.
#include "ethernet.hpp"
#include "wire.hpp"

namespace card {

constexpr uint32_t SHORTEST_FRAME = 60, ENTRIES_PER_ROUND = 64;

// To a cyclic comparison, a time more than half the mask's range ahead counts as past.
static bool is_due(const QueuePair& qp, const Piece& wait) {
    uint64_t mask = wait.compare, until = wait.operand & mask, clock = timestamp(*qp.send_cq, read_clock()) & mask;
    return wait.key == SMALLER ? until < clock : ((clock - until) & mask) <= mask / 2;
}

static bool send_frame(QueuePair& qp, const Work& work) {
    Bytes frame = work.inlined;
    uint32_t rest = work.message.total - frame.size();
    gather(qp, work.segments, 0, extend(frame, rest), rest), finish_reads();
    if (frame.size() < SHORTEST_FRAME) frame.resize(SHORTEST_FRAME);
    if (!link_is_up(qp)) return true;
    if (!qp.cable->send(frame)) return false;
    steer(*qp.cable, frame, read_clock(), true);
    return true;
}

bool advance_raw(QueuePair& qp) {
    uint32_t done = 0;
    for (; done < ENTRIES_PER_ROUND && qp.state == RTS && qp.completed != qp.rung; done++) {
        Work work = parse_send(qp, qp.completed);
        if (!work.fault && work.message.opcode == WAIT) {
            if (knob("REFUSED_WAIT") == std::to_string(work.message.key)) work.fault = LOCAL_OPERATION;
            else if (knob("IGNORED_WAIT") != std::to_string(work.message.key) && !is_due(qp, work.message)) break;
        }
        if (!work.fault && work.message.opcode == SEND && !send_frame(qp, work)) break;
        complete_send(qp, work, work.fault);
        if (work.fault) fail(qp, ("a send entry failed with syndrome " + std::to_string(work.fault)).c_str());
    }
    return done;
}

// The receiving half is ready from INIT on. A length error uses up its entry and the queue goes on: it is not among
// the syndromes after which mlx5e and DPDK restart a queue.
void receive_frame(QueuePair& qp, Cable& cable, const Bytes& frame, uint64_t time) {
    if (qp.state == RESET || qp.state == ERROR) return;
    uint16_t posted = posted_receives(qp);
    if (!posted) return void(cable.out_of_buffer++);
    if (posted > qp.receive_count) return fail(qp, "the receive record went backwards or overran the ring", QP_FATAL);
    std::vector<Segment> segments = parse_receive(qp);
    uint64_t room = 0;
    for (const Segment& segment : segments) room += segment.length;
    Syndrome syndrome = frame.size() > room                                    ? LOCAL_LENGTH
                        : scatter(qp, segments, 0, frame.data(), frame.size()) ? OK
                                                                               : LOCAL_PROTECTION;
    complete_frame(qp, frame.size(), time, syndrome);
    if (syndrome == LOCAL_PROTECTION) fail(qp, "the receive has a bad key or range");
}

}  // namespace card

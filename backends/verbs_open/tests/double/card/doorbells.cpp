// Doorbells. A WQE starts once both a doorbell's index and the send record have passed it.
//
// A doorbell is a WQE's first 8 bytes, as libmlx5 rings, or the producer index with a size of 0, as NVIDIA's device
// code does. Either way the index plus the size is where the posted WQEs end.
#include <algorithm>

#include "card.hpp"

namespace card {

constexpr uint32_t REGISTERS[] = {0x800, 0x900, 0xa00, 0xb00};  // two, each of two halves
constexpr uint64_t SWEEP_SHARE = 4;  // a page's sweeps take at most one part in five of the time

static bool can_send(const QueuePair& qp) { return qp.send_blocks && (qp.state == RTS || qp.state == ERROR); }

// NVIDIA rings before it writes the record, and then again. So an index beyond the record waits for it.
static void latch(QueuePair& qp, bool trust_record) {
    uint32_t record = read_record(qp.record + 1), recorded = qp.rung + uint16_t(record - qp.rung);
    if (record > 0xffff || recorded - qp.completed > qp.send_blocks)
        return fail(qp, "the send record went backwards or overran the ring", QP_FATAL);
    if (int32_t(qp.announced - recorded) > 0) return;
    qp.rung = qp.announced = trust_record ? recorded : qp.announced;
}

static void ring(QueuePair& qp, uint64_t value) {
    if (qp.own_register || !can_send(qp)) return;
    uint16_t end = (value >> 40) + ((value & 0x3f) + 3) / 4, ahead = end - qp.announced;
    if (ahead <= MAX_RING) qp.announced += ahead;  // otherwise a later doorbell was seen first
    latch(qp, false);
}

// The doorbell of a queue with no send record: the producer's index and then the queue's number, each shifted by 8.
static void take_own_doorbell(const Page& page, QueuePair& qp) {
    auto* word = reinterpret_cast<uint64_t*>(page.bytes + *qp.own_register);
    if (!__atomic_load_n(word, __ATOMIC_RELAXED)) return;
    uint64_t head = __atomic_exchange_n(word, 0, __ATOMIC_ACQ_REL), value = be64toh(head);
    uint32_t number = value >> 8 & 0xffffff;
    bool known = page.numbers.count(number) && !(value & 0xff000000ff);
    if (the().trace || !known) {
        Line line(known ? "doorbell" : "stray_doorbell");
        add_record(line, qp)("qpn", number)("offset", *qp.own_register).hex("bytes", &head, 8).write();
    }
    uint16_t ahead = (value >> 40) - qp.rung;
    bool late = ahead > MAX_RING;
    if (!known || number != qp.number || late || (qp.state != RTS && qp.state != ERROR)) return;
    if (qp.rung + ahead - qp.completed > qp.send_blocks) return fail(qp, "the doorbell overran the ring", QP_FATAL);
    qp.announced = qp.rung += ahead;
}

static void take_doorbell(Page& page, uint32_t offset) {
    auto* word = reinterpret_cast<uint64_t*>(page.bytes + offset);
    if (!__atomic_load_n(word, __ATOMIC_RELAXED)) return;
    uint64_t head = __atomic_exchange_n(word, 0, __ATOMIC_ACQ_REL);
    uint32_t number = be64toh(head) >> 8 & 0xffffff;
    // A kernel may still ring a queue that has just been destroyed, which a card ignores.
    bool known = page.numbers.count(number);
    if (the().trace || !known) {
        Line line(known ? "doorbell" : "stray_doorbell");
        if (the().qps.count(number)) add_record(line, the().qps[number]);
        line("qpn", number)("offset", offset).hex("bytes", &head, 8).write();
    }
    if (!known) return;
    for (QueuePair* qp : page.queues) {
        if (qp->number == number) ring(*qp, be64toh(head));
        else if (!qp->own_register) qp->maybe_rung = page.needs_sweep = true;
    }
}

// A store to memory hides the one before, which a store to a card does not. So a doorbell stands also for any that it
// may have hidden, and the page's other queues go by their records.
static void sweep(Page& page) {
    uint64_t started = now();
    for (QueuePair* qp : page.queues)
        if (std::exchange(qp->maybe_rung, false) && can_send(*qp)) latch(*qp, true);
    page.needs_sweep = false;
    page.next_sweep = now() + (now() - started) * SWEEP_SHARE;
}

void take_doorbells(bool all) {
    for (auto& [handle, page] : the().pages) {
        for (QueuePair* qp : page.queues)
            if (qp->own_register) take_own_doorbell(page, *qp);
        for (uint32_t offset : REGISTERS) take_doorbell(page, offset);
        if (page.needs_sweep && (all || now() >= page.next_sweep)) sweep(page);
    }
}

}  // namespace card

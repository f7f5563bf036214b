// The card's one thread, which runs while the process has a context open.
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "ethernet.hpp"
#include "wire.hpp"

namespace card {

constexpr uint32_t REGISTERS[] = {0x800, 0x900, 0xa00, 0xb00};  // two, each of two halves
constexpr uint64_t SHORTEST_SLEEP = 10'000, LONGEST_SLEEP = 4'000'000, PORT_CHECK_PERIOD = 50'000'000;
constexpr uint64_t CLOCK_TICK = 100'000;  // the longest sleep while a port is plugged in

static std::atomic<int> callers;
static std::atomic<bool> stopping;
static std::thread* engine;

Card& the() {
    static Card& card = *new Card;  // never destroyed: the engine may outlive main()
    return card;
}

uint64_t now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1'000'000'000ull + time.tv_nsec;
}

std::unique_lock<std::mutex> take_turn() {
    callers++;
    std::unique_lock turn(the().lock);
    callers--;
    return turn;
}

static void latch(QueuePair& qp) {
    if (qp.own_register || (qp.state != RTS && qp.state != ERROR)) return;
    uint32_t record = read_record(qp.record + 1), rung = qp.rung + uint16_t(record - qp.rung);
    if (record > 0xffff || rung - qp.completed > qp.send_blocks)
        return fail(qp, "the send record went backwards or overran the ring", QP_FATAL);
    qp.rung = rung;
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
        line.hex("record", qp.record + 1, 4)("qpn", number)("offset", *qp.own_register).hex("bytes", &head, 8).write();
    }
    uint16_t ahead = (value >> 40) - qp.rung;
    bool late = ahead > MAX_RING;
    if (!known || number != qp.number || late || (qp.state != RTS && qp.state != ERROR)) return;
    if (qp.rung + ahead - qp.completed > qp.send_blocks) return fail(qp, "the doorbell overran the ring", QP_FATAL);
    qp.rung += ahead;
}

// A record alone starts nothing. But one store to a register may hide another, so each wakes all the page's queues.
void take_doorbells() {
    for (auto& [handle, page] : the().pages) {
        for (QueuePair* qp : page.queues)
            if (qp->own_register) take_own_doorbell(page, *qp);
        for (uint32_t offset : REGISTERS) {
            auto* word = reinterpret_cast<uint64_t*>(page.bytes + offset);
            if (!__atomic_load_n(word, __ATOMIC_RELAXED)) continue;
            uint64_t head = __atomic_exchange_n(word, 0, __ATOMIC_ACQ_REL);
            uint32_t number = be64toh(head) >> 8 & 0xffffff;
            // A kernel may still ring a queue that has just been destroyed, which a card ignores.
            bool known = page.numbers.count(number);
            if (the().trace || !known) {
                Line line(known ? "doorbell" : "stray_doorbell");
                if (the().qps.count(number)) line.hex("record", the().qps[number].record + 1, 4);
                line("qpn", number)("offset", offset).hex("bytes", &head, 8).write();
            }
            if (known)
                for (QueuePair* qp : page.queues) latch(*qp);
        }
    }
}

static void watch_ports() {
    for (auto& [fd, context] : the().contexts) {
        for (uint32_t port = 1; port <= context.port_states.size(); port++) {
            uint8_t state = port_state(context, port), &known = context.port_states[port - 1];
            if ((state == 4) != (known == 4)) context.events.post(port, state == 4 ? PORT_ACTIVE : PORT_ERROR);
            known = state;
        }
    }
}

static bool work() {
    take_doorbells();
    bool moved = exchange_datagrams();
    if (clock_descriptor() >= 0) read_clock();
    for (auto& [number, qp] : the().qps) moved |= qp.raw && qp.state != ERROR ? advance_raw(qp) : advance(qp);
    moved |= take_frames();
    for (auto& [handle, cq] : the().cqs)
        if (cq.channel) notify(cq);
    return moved;
}

// It sleeps rather than spins, because on a small machine those who poll for its results need the cores.
static void run() {
    prctl(PR_SET_NAME, "connectx-double");
    prctl(PR_SET_TIMERSLACK, 1000);
    uint64_t last_moved = now(), last_checked = now();
    while (!stopping) {
        while (callers) usleep(10);
        std::unique_lock turn(the().lock);
        if (now() - last_checked > PORT_CHECK_PERIOD) watch_ports(), last_checked = now();
        bool moved = work();
        auto plugged_in = [](auto& item) { return item.second.plugged_in; };
        bool ticking = std::any_of(the().contexts.begin(), the().contexts.end(), plugged_in);
        turn.unlock();
        if (moved) last_moved = now();
        else await_datagram(std::clamp((now() - last_moved) / 4, SHORTEST_SLEEP, ticking ? CLOCK_TICK : LONGEST_SLEEP));
    }
}

void start_engine() {
    if (engine) return;
    join_wire();
    stopping = false;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    engine = new std::thread(run);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void stop_engine() {
    if (!engine) return;
    stopping = true;
    engine->join();
    delete engine;
    engine = nullptr;
    leave_wire();
    stop_clock();
}

}  // namespace card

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
    take_doorbells(false);
    bool moved = exchange_datagrams();
    if (clock_descriptor() >= 0) read_clock();
    for (auto& [number, qp] : the().qps) moved |= qp.raw && qp.state != ERROR ? advance_raw(qp) : advance(qp);
    moved |= take_frames();
    finish_copies();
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

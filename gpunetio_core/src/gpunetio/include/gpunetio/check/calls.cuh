// Tells the race checker what each queue call promises. In any other build, the macros here leave nothing.
#pragma once

#include <gpunetio/core/group.cuh>

#ifndef GPUNETIO_CHECK

#define GPUNETIO_CHECKED(...)
#define GPUNETIO_UNCHECKED

#else

#include <gpunetio/check/runtime.h>

// Begins a call: the expression makes that same call again, with the checker looking away.
#define GPUNETIO_CHECKED(...) \
    if (gpunetio_check_is_looking()) return gpunetio::check::__VA_ARGS__;
#define GPUNETIO_UNCHECKED const gpunetio::check::Unchecked gpunetio_unchecked

namespace gpunetio::check {

struct Unchecked {
    Unchecked() { gpunetio_check_look_away(1); }
    ~Unchecked() { gpunetio_check_look_away(-1); }
};

template <class Call>
auto unchecked(Call call) {
    GPUNETIO_UNCHECKED;
    return call();
}

// Where a handle's next bytes lie in this process, if they do. A post beyond its end is refused, and moves nothing.
inline uint64_t at(const Buffer& buffer, uint64_t bytes) { return bytes <= buffer.size() ? buffer.raw.base + buffer.raw.offset : 0; }
template <class Remote>
uint64_t at(const Remote& remote, uint64_t bytes) {
    return remote.raw.alias && bytes <= remote.size() ? remote.raw.alias + remote.raw.offset : 0;
}

template <class Call>
auto post(gpunetio_queue queue, Scope scope, gpunetio_check_post what, Call call) {
    if (!queue.state) return unchecked(call);
    const Group group(scope);
    if (scope != Scope::thread) group.sync();  // the post releases every member's writes
    uint64_t number = group.is_leader() ? gpunetio_check_posting(queue.state, &what) : 0;
    GPUNETIO_UNCHECKED;
    auto ticket = call();
    if (number) gpunetio_check_posted(number, ticket.value, ticket.was_refused());
    if (scope != Scope::thread) number = group.led([&] { return number; });
    if (!ticket.was_refused()) ticket.value = number;
    return ticket;
}

// Calls `wait` with the backend's own ticket or receipt. It says whether that is complete.
template <class Queue, class Token, class Wait>
void await(const Queue& queue, Token token, Wait wait) {
    const uint64_t number = token.value;
    const bool is_known = !number || token.was_refused() || gpunetio_check_ticket_of(number, &token.value);
    if (!is_known) gpunetio_cpu_trap("a wait for a ticket that is not one of the last million posts',", nullptr, 0);
    const bool is_complete = unchecked([&] { return wait(token); });
    if (is_complete && number && !token.was_refused()) gpunetio_check_completed(number);
    if (queue.raw.state && platform::pointer<const gpunetio_state>(queue.raw.state)->failure) gpunetio_check_failed(queue.raw.state);
}

template <class Queue>
bool test(const Queue& queue, Ticket ticket) {
    bool done;
    return await(queue, ticket, [&](Ticket own) { return done = queue.test(own); }), done;
}

template <class Queue>
Status wait(const Queue& queue, Ticket ticket, Timeout timeout, Site site) {
    Status status;
    return await(queue, ticket, [&](Ticket own) { return (status = queue.wait(own, timeout, site)) == Status::ok; }), status;
}

template <class Queue, class Receipt>
auto receive(const Queue& queue, Receipt receipt, Timeout timeout, Site site) {
    decltype(queue.wait(receipt)) received;
    return await(queue, receipt, [&](Receipt own) { return (received = queue.wait(own, timeout, site)).status == Status::ok; }), received;
}

template <class Queue>
Status flush(const Queue& queue, Timeout timeout, Site site) {
    Status status;
    await(queue, Ticket{}, [&](Ticket) { return (status = queue.flush(timeout, site)) == Status::ok; });
    if (status == Status::ok) gpunetio_check_flushed(queue.raw.state);
    return status;
}

// An owner's posts promise what any others do.
template <class Own, class Body>
void share(Own own, Body& body) {
    body(own);
}

inline uint64_t word_of(const Signal& signal) { return signal.raw.words + signal.raw.index * sizeof(uint64_t); }

template <class Queue>
uint64_t read_signal(const Queue& queue, Signal signal) {
    const uint64_t value = unchecked([&] { return queue.read_signal(signal); });
    return gpunetio_check_signalled(word_of(signal), value), value;
}

// It is sure only of the value that it asked for, however far the counter has got.
template <class Queue>
Status wait_signal(const Queue& queue, Signal signal, uint64_t at_least, Timeout timeout, Site site) {
    const Status status = unchecked([&] { return queue.wait_signal(signal, at_least, timeout, site); });
    if (status == Status::ok) gpunetio_check_signalled(word_of(signal), at_least);
    return status;
}

}  // namespace gpunetio::check

#endif

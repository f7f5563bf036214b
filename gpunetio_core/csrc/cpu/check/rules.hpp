// The guarantees of docs/concepts.md, as a test of whether two accesses are ordered.
#pragma once

#include <gpunetio/check/runtime.h>

#include <array>
#include <set>
#include <string>

#include "clock.hpp"

namespace gpunetio::cpu::check {

// What can be known of a queue's earlier posts. Each has a realm of its own in a clock.
enum Promise : uint32_t {
    kComplete,   // by a ticket
    kLanded,     // its puts, by a signal or a receive at the peer
    kSeparated,  // its puts from its later ones, by a signal between them
    kReceived,   // its receives, by a receipt
    kSeen,       // its values and atomics, by a look at their word
    kPromises
};

// A queue's sends, or its receives. While each comes after the last, they match the peer's in that order.
struct Turns {
    uint64_t count = 0;
    Moment last{};
    bool are_ordered = true;

    uint64_t take(const Moment& moment, const Clock& known) {
        are_ordered &= !count || known.covers(last);
        return last = moment, ++count;
    }
};

struct Queue {
    uint32_t first_realm;
    uint64_t device, peer;
    bool is_retired = false;  // it has failed, or was reset or closed
    // Streams and launches that may have posts in flight. The posts of any other ended with their launch.
    std::set<std::pair<uint32_t, uint32_t>> open;
    Turns sends, receives;

    uint32_t realm(Promise promise) const { return first_realm + promise; }
    // Makes that promise of the posts that `known` covers.
    Clock promise(Promise promise, const Clock& known) const;
};

// A thread's accesses from one instruction, or one post.
struct Origin {
    Moment moment;
    std::array<const void*, 6> sites;  // return addresses, innermost first
    const void* kernel;
    std::shared_ptr<Queue> queue;  // null unless it is a post
    gpunetio_check_kind kind;
    uint64_t number;  // among all posts
    uint64_t turn;    // of a receive: 1 for its queue's first
    bool was_refused, ended_with_launch;

    bool has_finished(const Clock& known) const;
    // Whether it is a put of which only a signal or a receipt has told.
    bool has_only_landed(const Clock& known) const;
};

enum class Role : uint8_t { reads, writes, adds };

struct Access {
    std::shared_ptr<const Origin> origin;  // null for the host's
    Role role;

    bool is_post() const { return origin && origin->queue; }
};

// Races between threads alone are left out: many are harmless, and no guarantee of ours is at stake.
bool conflict(const Access& a, const Access& b);
// `known` is the clock of `later`.
bool is_ordered(const Access& earlier, const Access& later, const Clock& known);
// Whether whatever conflicts with `earlier` also does with `later`.
bool stands_for(const Access& later, const Access& earlier);
std::string broken_rule(const Access& earlier, const Access& later, const Clock& known);

}  // namespace gpunetio::cpu::check

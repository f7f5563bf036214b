#include "rules.hpp"

namespace gpunetio::cpu::check {

namespace {

bool is_put(gpunetio_check_kind kind) { return kind <= GPUNETIO_CHECK_SIGNAL; }
bool is_fetch(gpunetio_check_kind kind) { return kind == GPUNETIO_CHECK_GET || kind == GPUNETIO_CHECK_ATOMIC; }

const char* rule_for_two_posts(const Origin& first, const Origin& second) {
    if (first.queue != second.queue) return "Nothing orders two queues' posts: let one wait for the other's ticket or signal";
    if (is_put(first.kind) && is_put(second.kind)) return "Two puts may land in either order: put a signal between them, or wait for the first one's ticket";
    return "These posts may overtake each other: wait for the first one's ticket";
}

}  // namespace

Clock Queue::promise(Promise promise, const Clock& known) const {
    std::vector<Moment> entries;
    for (Moment entry : known.entries()) {
        if (entry.realm) break;
        const auto next = open.lower_bound({entry.stream, entry.launch});
        if (next == open.end() || next->first != entry.stream || next->second > (entry.launch ? entry.launch : entry.time)) continue;
        entry.realm = realm(promise);
        entries.push_back(entry);
    }
    return Clock(std::move(entries));
}

bool Origin::has_finished(const Clock& known) const {
    if (!queue) return known.covers(moment);
    if (was_refused || queue->is_retired || (ended_with_launch && known.covers_launch(moment))) return true;
    if (kind == GPUNETIO_CHECK_RECV) return known.covers(moment, queue->realm(kReceived));
    const bool lands = is_put(kind) || kind == GPUNETIO_CHECK_SEND;
    return known.covers(moment, queue->realm(kComplete)) || (lands && known.covers(moment, queue->realm(kLanded)));
}

bool Origin::has_only_landed(const Clock& known) const {
    return queue && kind == GPUNETIO_CHECK_PUT && known.covers(moment, queue->realm(kLanded)) &&
           !known.covers(moment, queue->realm(kComplete)) && !(ended_with_launch && known.covers_launch(moment));
}

bool conflict(const Access& a, const Access& b) {
    if ((!a.is_post() && !b.is_post()) || a.origin == b.origin) return false;
    if (a.role == Role::adds) return b.role == Role::writes && !b.is_post();
    if (b.role == Role::adds) return a.role == Role::writes && !a.is_post();
    return a.role == Role::writes || b.role == Role::writes;
}

bool is_ordered(const Access& earlier, const Access& later, const Clock& known) {
    const Origin& first = *earlier.origin;
    if (first.has_finished(known)) return true;
    if (!first.queue) return false;
    if (earlier.role == Role::adds || first.kind == GPUNETIO_CHECK_PUT_VALUE)
        if (known.covers(first.moment, first.queue->realm(kSeen))) return true;
    if (!later.is_post() || later.origin->queue != first.queue) return false;
    if (earlier.role == Role::adds && later.role == Role::adds) return known.covers(first.moment);
    if (!is_put(first.kind)) return false;
    // A NIC's read never passes its queue's earlier writes.
    return known.covers(first.moment, is_fetch(later.origin->kind) ? 0 : first.queue->realm(kSeparated));
}

bool stands_for(const Access& later, const Access& earlier) {
    if (later.role == Role::adds || earlier.role == Role::adds) return later.role == earlier.role;
    return (later.role == Role::writes || earlier.role == Role::reads) && (later.is_post() || !earlier.is_post());
}

std::string broken_rule(const Access& earlier, const Access& later, const Clock& known) {
    if (earlier.is_post() && later.is_post()) return rule_for_two_posts(*earlier.origin, *later.origin);
    const Access& post = earlier.is_post() ? earlier : later;
    const gpunetio_check_kind kind = post.origin->kind;
    // Else either may have been meant to come first, so the rule for each order is given.
    const bool post_came_first = earlier.is_post() && known.covers(earlier.origin->moment);
    if (post.role == Role::adds) return "An add may still be on its way, so never clear a signal: wait for a higher value";
    if (post.role == Role::reads && kind == GPUNETIO_CHECK_GET)
        return "A get's source may change only before a signal that the get waits for, or after its ticket: a signal does not order an earlier get";
    if (post.role == Role::reads)
        return std::string("A source may change only once its post's ticket is complete, even if the kernel has ended") +
               (post_came_first ? "" : "; and a post releases only its own thread's writes, so put a barrier before it");
    if (kind == GPUNETIO_CHECK_RECV) return "A receive's buffer is the queue's until its receipt has been waited for";
    if (!is_put(kind)) return "A post's destination is the queue's until its ticket is complete: a signal does not order it";
    return std::string("A put's target may be used only after a wait for a signal that follows the put on the same queue") +
           (post_came_first ? "" : "; and it may be refilled only after its owner has signalled that it is done");
}

}  // namespace gpunetio::cpu::check

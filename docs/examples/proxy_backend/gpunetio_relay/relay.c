/* The host thread's side. A real driver would start entries on its library in `post`, and complete them in `poll`. */
#include <gpunetio/host.h>
#include <string.h>

#include "layout.h"

enum { PEER_GONE = 1, NOT_WRITABLE, SOURCE_CLOSED }; /* FAILURES in __init__.py */
enum { KEYS = 1 << 16, WRITABLE = KEYS, PIECE = 1 << 20 };

/* Context in __init__.py. */
typedef struct {
    const relay_entry* entries;
    uint64_t* completed;
    gpunetio_report* report;
    const uint64_t* keys;
    uint64_t depth, peer_key, executed, copied, moved, failed;
} context;

static int is_open(const context* queue, uint64_t key) { return queue->keys[key % KEYS] == key; }

static uint32_t obstacle(const context* queue, const relay_entry* entry) {
    if (!is_open(queue, queue->peer_key)) return PEER_GONE;
    if (!is_open(queue, entry->dst_key) || !(entry->dst_key & WRITABLE)) return NOT_WRITABLE;
    return entry->is_signal || is_open(queue, entry->src_key) ? 0 : SOURCE_CLOSED;
}

uint64_t relay_post(void* opaque, uint64_t first, uint64_t end) {
    context* queue = opaque;
    for (; first < end && !queue->failed; queue->executed = ++first) {
        const relay_entry* entry = &queue->entries[first % queue->depth];
        const uint32_t code = obstacle(queue, entry);
        if (code) {
            queue->failed = 1;
            gpunetio_report_failure(queue->report, GPUNETIO_CAUSE_BACKEND, code);
            break;
        }
        if (entry->is_signal) {
            __atomic_fetch_add((uint64_t*)entry->dst, entry->amount, __ATOMIC_RELEASE); /* after earlier puts' bytes */
            continue;
        }
        const uint64_t left = entry->amount - queue->copied, piece = left < PIECE ? left : PIECE;
        memmove((char*)entry->dst + queue->copied, (const char*)entry->src + queue->copied, piece);
        gpunetio_report_progress(queue->report);
        queue->moved = 1;
        queue->copied = piece < left ? queue->copied + piece : 0;
        if (queue->copied) break; /* other queues get their turn */
    }
    return first;
}

int relay_poll(void* opaque) {
    context* queue = opaque;
    if (!queue->moved && *queue->completed == queue->executed) return 0;
    queue->moved = 0;
    __atomic_store_n(queue->completed, queue->executed, __ATOMIC_RELEASE); /* after the entries were read and run */
    return 1;
}

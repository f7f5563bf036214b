// What two queues' host threads say to each other, little-endian. Changing it needs a new protocol version.
#pragma once

#include <cstdint>

namespace gpunetio::ofi {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "messages are sent as they lie in memory");

enum class Kind : uint32_t {
    news,  // nothing but the sender's Standing
    // Requests, which the peer executes in order and counts.
    look_up,  // of a region; answered by a grant
    write,
    read,  // answered by data, like the two atomics
    signal,
    fetch_add,
    compare_swap,
    send,
    scatter,  // a bundle of puts, whose bytes were written to a tray just before
    gather,   // a bundle of gets; answered by data, whose bytes were written to a tray just before
    // Answers.
    grant,
    data,
};

// Every message repeats this. The counts only rise.
struct Standing {
    uint64_t executed;     // of the peer's requests
    uint64_t receives;     // posted by the sender's kernels
    uint64_t revocations;  // each voids all grants that the sender has given
    uint64_t obeyed;       // the peer's revocations, after which none of the sender's writes or reads was under way
    uint32_t refusal;      // why the next request, and all after it, will not be executed
    uint32_t leaving;
};

struct Header {
    uint64_t to, from;  // the queues' tokens
    uint64_t sequence;
    Standing standing;
    Kind kind;
    uint32_t payload_bytes;
    uint64_t piece;  // the requester's own number, which an answer repeats
    uint64_t region, offset;
    uint64_t bytes;  // of a read, or of a whole send
    // In news, `value` says that writes have landed since the last; in a send within one process, it is the source.
    // In a bundle, `offset` is the tray's number and `value` the key of the requester's trays.
    uint64_t value, expected;
};

// A bundle's payload lists these. Their bytes lie end to end in its tray.
struct Part {
    uint64_t region, offset, bytes;
};

// Each end has this many trays for its own bundles, and as many for its peer's.
constexpr unsigned kTrays = 16;
constexpr uint64_t kTrayBytes = 256 << 10;

// How to reach a region through the provider.
struct Grant {
    uint64_t key, base, bytes;
    uint64_t tray_key;  // 0 if the sender takes no bundles
    uint32_t rights;
    uint16_t direct, on_gpu;
};

constexpr uint32_t kPayloadBytes = 8192;

struct Message {
    Header header;
    uint8_t payload[kPayloadBytes];
};

static_assert(sizeof(Header) == 120 && sizeof(Grant) == 40 && sizeof(Part) == 24, "the wire format has no padding");

}  // namespace gpunetio::ofi

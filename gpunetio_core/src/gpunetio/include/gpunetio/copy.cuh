// Copying by a kernel's own threads, 16 aligned bytes at a time whatever the size and alignment. No byte outside
// the source is read, and none outside the target is written.
#pragma once

#include <gpunetio/core/control.cuh>
#include <gpunetio/core/group.cuh>

namespace gpunetio {

// Addresses that do not overlap.
struct Transfer {
    uint64_t dst;
    uint64_t src;
    uint64_t bytes;
};

namespace detail {

using platform::Words4;

constexpr unsigned kWide = sizeof(Words4);
constexpr unsigned kLoadsAtOnce = 4;  // by each member, before it needs the first one's result

// The 16 bytes that start `skew` bytes into `low`, and go on in `high`.
GPUNETIO_DEVICE Words4 straddle(Words4 low, Words4 high, unsigned skew) {
    uint32_t words[8] = {low.word[0],  low.word[1],  low.word[2],  low.word[3],
                         high.word[0], high.word[1], high.word[2], high.word[3]};
    // Choices between registers: indexing by `skew` would put the array on the stack.
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = skew & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = skew & 4 ? words[i + 1] : words[i];
    Words4 result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result.word[i] = uint32_t((uint64_t(words[i + 1]) << 32 | words[i]) >> skew % 4 * 8);
    return result;
}

// A member's part of the first `loads` words for each member, among `count`. Neighbours touch neighbouring words.
template <unsigned loads, class Load>
GPUNETIO_DEVICE void copy_round(Words4* to, const Words4* from, unsigned count, Share share, Load load) {
    Words4 words[loads] = {};  // left undefined, they would count as live across the caller's loop, and spill
#pragma unroll
    for (unsigned i = 0, at = share.rank; i < loads; ++i, at += share.members)
        if (at < count) words[i] = load(from + at);
#pragma unroll
    for (unsigned i = 0, at = share.rank; i < loads; ++i, at += share.members)
        if (at < count) platform::store_words(to + at, words[i]);
}

template <unsigned loads, class Watch, class Load>
GPUNETIO_DEVICE bool copy_words(Watch control, Words4* to, const Words4* from, uint64_t count, Share share, Load load) {
    constexpr unsigned kRoundsBetweenLooks = 64;  // at the queue, so that an abort ends a long copy
    const unsigned step = loads * share.members;
    for (unsigned round = 1; count > step; ++round, count -= step, to += step, from += step) {
        copy_round<loads>(to, from, step, share, load);
        if (round % kRoundsBetweenLooks) continue;
        if (control.has_failed()) return false;
        if (share.rank == 0) control.note_progress();
    }
    copy_round<loads>(to, from, unsigned(count), share, load);
    return true;
}

template <class Unit>
GPUNETIO_DEVICE void copy_units(uint64_t dst, uint64_t src, unsigned bytes, Share share) {
#pragma unroll 1
    for (unsigned at = share.rank * sizeof(Unit); at < bytes; at += share.members * sizeof(Unit))
        *platform::pointer<Unit>(dst + at) = *platform::pointer<Unit>(src + at);
}

// The few bytes before or after the wide accesses.
GPUNETIO_DEVICE void copy_edge(uint64_t dst, uint64_t src, unsigned bytes, Share share) {
    if ((dst | src | bytes) % 8 == 0) copy_units<uint64_t>(dst, src, bytes, share);
    else if ((dst | src | bytes) % 4 == 0) copy_units<uint32_t>(dst, src, bytes, share);
    else copy_units<uint8_t>(dst, src, bytes, share);
}

// `control` is a Control, or has its has_failed and note_progress.
template <class Watch>
inline GPUNETIO_OUTLINED bool copy_any(Watch control, Transfer transfer, Share share) {
    const auto [dst, src, bytes] = transfer;
    const unsigned skew = (src - dst) % kWide;
    // A skewed word is read as two aligned ones, and both must lie within the source.
    unsigned head = (0 - dst) % kWide;
    if (head < skew) head += kWide;
    if (head > bytes) head = unsigned(bytes);
    const uint64_t count = remaining(skew ? kWide - skew : 0, bytes - head) / kWide, end = head + count * kWide;
    copy_edge(dst, src, head, share);
    copy_edge(dst + end, src + end, unsigned(bytes - end), share);

    auto* to = platform::pointer<Words4>(dst + head);
    auto* from = platform::pointer<const Words4>(src + head - skew);
    if (!skew) return copy_words<kLoadsAtOnce>(control, to, from, count, share, [](auto* at) { return platform::load_words(at); });
    return copy_words<kLoadsAtOnce / 2>(control, to, from, count, share, [skew](auto* at) {
        return straddle(platform::load_words(at), platform::load_words(at + 1), skew);
    });
}

inline GPUNETIO_OUTLINED bool copy_in_turns(Control control, Transfer mine, Lanes lanes) {
    bool copied = true;
    lanes.sync();  // the others read what this lane wrote to its source
    for (unsigned left = lanes.mask(); left; left &= left - 1) {
        const unsigned owner = __ffs(left) - 1;
        const Share share{lanes.rank(), lanes.count()};
        const bool whole = lanes.all(copy_any(lanes.from_lane(owner, control), lanes.from_lane(owner, mine), share));
        if (owner == platform::lane()) copied = whole;
    }
    lanes.sync();  // this lane's next fence or load covers what the others stored for it
    return copied;
}

}  // namespace detail

// As much as these members copy in one round of loads.
GPUNETIO_DEVICE unsigned short_bytes(Share share) { return detail::kLoadsAtOnce * detail::kWide * share.members; }

// Whether it is no more than that, in whole and aligned words.
GPUNETIO_DEVICE bool is_short(Transfer transfer, Share share) {
    const auto [dst, src, bytes] = transfer;
    return ((dst | src | bytes) % detail::kWide == 0) & (bytes <= short_bytes(share));
}

// One member's part of such a transfer.
GPUNETIO_DEVICE void copy_short(Transfer transfer, Share share) {
    using namespace detail;
    copy_round<kLoadsAtOnce>(platform::pointer<Words4>(transfer.dst), platform::pointer<const Words4>(transfer.src),
                             unsigned(transfer.bytes / kWide), share, [](auto* at) { return platform::load_words(at); });
}

// One member's part of any transfer; the caller synchronises the members. False if the queue failed meanwhile.
GPUNETIO_DEVICE bool copy_share(Control control, Transfer transfer, Share share) {
    if (!is_short(transfer, share)) return detail::copy_any(control, transfer, share);
    copy_short(transfer, share);
    return true;
}

// The caller's whole transfer. Lanes that call at once copy each other's long ones together, whatever their queues.
GPUNETIO_DEVICE bool copy_among_lanes(Control control, Transfer mine) {
    constexpr uint64_t kLongestAlone = 256;  // a few trips to memory, where a turn for each lane takes 32
    if (mine.bytes <= kLongestAlone) return copy_share(control, mine, {0, 1});
    return detail::copy_in_turns(control, mine, Lanes::present());
}

}  // namespace gpunetio

// The p2p driver: the posting threads store straight to the peer's memory. So a post has been carried out when it
// returns, and needs no ring; only its stores may still be on their way.
#pragma once

#include <gpunetio/copy.cuh>
#include <gpunetio/rdma/backend.cuh>
#include <gpunetio_dma/keys.cuh>

namespace gpunetio::p2p {

using rdma::Target;

struct Queue {
    uint64_t peer_key;  // of the queue at the other end; until there is one, a key that is never open
    // If the peer's keys are those of a mirror: that queue's slot, above the address of the table itself. Else 0.
    uint64_t behind_mirror;

    GPUNETIO_DEVICE Ticket put(Control control, Target dst, Local src, uint64_t bytes, Post) {
        return ticket(may_put(control, dst, src, dst) && store_mine(control, dst, src, bytes));
    }

    GPUNETIO_DEVICE Ticket put_signal(Control control, Target dst, Local src, uint64_t bytes, Target word, uint64_t add,
                                      Post) {
        if (!may_put(control, dst, src, word) || !store_mine(control, dst, src, bytes)) return Ticket::refused();
        raise(word, add);
        return ticket(true);
    }

    // For a short message of whole words. All that it checks takes one trip to memory.
    template <class Fits>
    GPUNETIO_DEVICE Ticket try_put_signal(Attempt<Fits> attempt, Target dst, Local src, uint64_t bytes, Target word,
                                          uint64_t add) const {
        constexpr Share kAlone{0, 1};
        const Transfer transfer{dst.address, src.address, bytes};
        if (bytes > short_bytes(kAlone)) return Ticket::refused();
        const KeyCheck queue(attempt.first_word, true), source(src.key), target(dst.key, true), counter(word.key, true);
        const uint64_t key = platform::load<platform::gpu>(&peer_key);
        const Control::Glance glance = attempt.control.glance();
        // Two branches, or the compiler would put the arithmetic of `fits` ahead of those loads.
        if (!is_short(transfer, kAlone) || keys::in_host(dst.key)) return Ticket::refused();
        if (!attempt.fits()) return Ticket::refused();
        platform::prefetch(platform::pointer<char>(src.address));  // a load could fault, if the source was closed
        const uint32_t lacking = queue.lacks(Right::open) | source.lacks(Right::open) | target.lacks(Right::write) |
                                 counter.lacks(Right::write);
        if (!(glance.is_clear() & !((key ^ attempt.first_word) | lacking))) return Ticket::refused();
        copy_short(transfer, kAlone);
        raise(word, add);
        return ticket(true);
    }

    GPUNETIO_DEVICE Ticket put_together(Control control, Group group, Target dst, Local src, uint64_t bytes, Post) {
        return ticket(group.all(may_put(control, dst, src, dst) && store_share(control, group, dst, src, bytes)));
    }

    GPUNETIO_DEVICE Ticket put_signal_together(Control control, Group group, Target dst, Local src, uint64_t bytes,
                                               Target word, uint64_t add, Post) {
        if (!group.all(may_put(control, dst, src, word) && store_share(control, group, dst, src, bytes)))
            return Ticket::refused();
        if (group.is_leader()) raise(word, add);
        group.sync();  // every member's ticket covers the signal
        return ticket(true);
    }

    GPUNETIO_DEVICE Ticket signal(Control control, Target word, uint64_t add, Post) {
        if (!may_write(control, word)) return Ticket::refused();
        raise(word, add);
        return ticket(true);
    }

    GPUNETIO_DEVICE Ticket put_value(Control control, Target dst, uint64_t bits, uint32_t bytes, Post) {
        if (!may_write(control, dst)) return Ticket::refused();
        store_value(dst.address, bits, bytes);
        return ticket(landed(dst));
    }

    GPUNETIO_DEVICE Ticket get(Control control, Local dst, Target src, uint64_t bytes, Post) {
        return ticket(may_fetch(control, dst, src, Right::read) &&
                      copy_among_lanes(control, {dst.address, src.address, bytes}));
    }

    GPUNETIO_DEVICE Ticket get_together(Control control, Group group, Local dst, Target src, uint64_t bytes, Post) {
        return ticket(group.all(may_fetch(control, dst, src, Right::read) &&
                                copy_share(control, {dst.address, src.address, bytes}, group.share())));
    }

    GPUNETIO_DEVICE Ticket fetch_add(Control control, Local old, Target word, uint64_t add, Post) {
        return atomic(control, old, word, [=](uint64_t* at) { return platform::fetch_add_system(at, add); });
    }

    GPUNETIO_DEVICE Ticket compare_swap(Control control, Local old, Target word, uint64_t expected, uint64_t desired,
                                        Post) {
        return atomic(control, old, word,
                      [=](uint64_t* at) { return platform::compare_exchange_system(at, expected, desired); });
    }

    GPUNETIO_DEVICE Queue snapshot() const {
        const auto [key, behind] = platform::load_pair(&peer_key);
        return {key, behind};
    }
    GPUNETIO_DEVICE void ring(Control) {}
    GPUNETIO_DEVICE Ticket last(Control) { return ticket(true); }

    GPUNETIO_DEVICE bool test(Control, Ticket) {
        platform::fence<platform::system>();  // the stores of every earlier post land before the caller goes on
        return true;
    }

private:
    static GPUNETIO_DEVICE Ticket ticket(bool posted) { return posted ? Ticket{1} : Ticket::refused(); }

    // A key as the peer's own table knows it.
    GPUNETIO_DEVICE uint64_t unmirrored(uint64_t key) const {
        constexpr unsigned kSlotShift = 48;
        const uint64_t table = KeyCheck::address(behind_mirror);
        const uint64_t mirror = KeyCheck::address(peer_key) - (behind_mirror >> kSlotShift) * sizeof(uint64_t);
        return table && KeyCheck::address(key) - mirror < KeyCheck::kTableBytes ? key - mirror + table : key;
    }

    // For a post whose keys were refused. A mirror is empty until the peer connects, so its table has the last word.
    static GPUNETIO_OUTLINED bool ask_owner(Queue self, Control control, uint64_t first, uint64_t second, Right right) {
        const KeyCheck queue(self.unmirrored(self.peer_key)), one(self.unmirrored(first)), other(self.unmirrored(second));
        const KeyCheck memory = one.allows(right) ? other : one;
        if (!queue.is_open()) return keys::refuse(control, GPUNETIO_DMA_PEER_CLOSED);
        return memory.allows(right) ||
               keys::refuse(control, memory.is_open() ? GPUNETIO_DMA_REMOTE_ACCESS : GPUNETIO_DMA_REMOTE_CLOSED);
    }

    GPUNETIO_DEVICE bool may_write(Control control, Target dst) const {
        const KeyCheck queue(peer_key), target(dst.key);
        return !(queue.lacks(Right::open) | target.lacks(Right::write)) || ask_owner(*this, control, dst.key, dst.key, Right::write);
    }

    GPUNETIO_DEVICE bool may_put(Control control, Target dst, Local src, Target word) const {
        platform::prefetch(platform::pointer<char>(src.address));  // its trip overlaps these
        const KeyCheck queue(peer_key), source(src.key), target(dst.key), counter(word.key);
        if (!source.is_open()) return keys::refuse(control, GPUNETIO_DMA_LOCAL_CLOSED);
        return !(queue.lacks(Right::open) | target.lacks(Right::write) | counter.lacks(Right::write)) ||
               ask_owner(*this, control, dst.key, word.key, Right::write);
    }

    GPUNETIO_DEVICE bool may_fetch(Control control, Local dst, Target src, Right right) const {
        const KeyCheck queue(peer_key), target(dst.key), source(src.key);
        if (!target.allows(Right::local_write))
            return keys::refuse(control, target.is_open() ? GPUNETIO_DMA_LOCAL_READ_ONLY : GPUNETIO_DMA_LOCAL_CLOSED);
        return !(queue.lacks(Right::open) | source.lacks(right)) || ask_owner(*this, control, src.key, src.key, right);
    }

    static GPUNETIO_DEVICE bool store_mine(Control control, Target dst, Local src, uint64_t bytes) {
        return copy_among_lanes(control, {dst.address, src.address, bytes}) && landed(dst);
    }
    static GPUNETIO_DEVICE bool store_share(Control control, Group group, Target dst, Local src, uint64_t bytes) {
        return copy_share(control, {dst.address, src.address, bytes}, group.share()) && landed(dst);
    }

    // The fence of a signal in this GPU does not order stores to the host, so a put there brings its own.
    static GPUNETIO_DEVICE bool landed(Target dst) {
        if (keys::in_host(dst.key)) platform::fence<platform::system>();
        return true;
    }

    // Orders every earlier put before the access to `word` that follows.
    static GPUNETIO_DEVICE void release_to(Target word) {
        if (keys::in_this_gpu(word.key)) platform::fence_release<platform::gpu>();
        else platform::fence_release<platform::system>();
    }

    static GPUNETIO_DEVICE void raise(Target word, uint64_t add) {
        release_to(word);
        platform::add_system(platform::pointer<uint64_t>(word.address), add);
    }

    template <class Update>
    GPUNETIO_DEVICE Ticket atomic(Control control, Local old, Target word, Update update) const {
        if (!may_fetch(control, old, word, Right::write)) return Ticket::refused();
        release_to(word);
        store_value(old.address, update(platform::pointer<uint64_t>(word.address)), sizeof(uint64_t));
        return ticket(true);
    }

    // An aligned word goes in one store, so that a reader never sees half of it.
    static GPUNETIO_DEVICE void store_value(uint64_t address, uint64_t bits, uint32_t bytes) {
        using namespace platform;
        if (bytes == 8 && address % 8 == 0) return store<platform::system>(pointer<uint64_t>(address), bits);
        if (bytes == 4 && address % 4 == 0) return store<platform::system>(pointer<uint32_t>(address), uint32_t(bits));
        for (uint32_t i = 0; i < bytes; ++i) pointer<uint8_t>(address)[i] = uint8_t(bits >> 8 * i);
    }
};

}  // namespace gpunetio::p2p

// The device half of the backend contract, version 1. A backend's header defines a struct that is the
// state of one of its queues, in the executor's memory, with these members:
//
//   required  Ticket put(Control, Target dst, Local src, uint64_t bytes, Post);
//             Ticket signal(Control, Target word, uint64_t add, Post);
//             Ticket last(Control);           the ticket of the latest post
//             bool test(Control, Ticket);     never blocks; true only for success; starts deferred posts
//   optional  Ticket put_signal(Control, Target dst, Local src, uint64_t bytes, Target word, uint64_t add, Post);
//             Ticket put_value(Control, Target dst, uint64_t bits, uint32_t bytes, Post);
//             Ticket get(Control, Local dst, Target src, uint64_t bytes, Post);
//             Ticket fetch_add(Control, Local old, Target word, uint64_t add, Post);
//             Ticket compare_swap(Control, Local old, Target word, uint64_t expected, uint64_t desired, Post);
//             Ticket send(Control, Local src, uint64_t bytes, Post);
//             Receipt recv(Control, Local dst, uint64_t capacity);
//             bool test_receipt(Control, Receipt, uint64_t* bytes);
//             Ticket put_together(Control, Group, Target dst, Local src, uint64_t bytes, Post);
//             Ticket put_signal_together(Control, Group, Target dst, Local src, uint64_t bytes, Target word, uint64_t add, Post);
//             Ticket get_together(Control, Group, Local dst, Target src, uint64_t bytes, Post);
//             template <class Fits>
//             Ticket try_put_signal(Attempt<Fits>, Target dst, Local src, uint64_t bytes, Target word, uint64_t add);
//             bool test_in_wait(Control, Ticket, Timeout);   as test, for a caller that waits: it may look several times
//             bool can_be_owned();  Owner own(Control, auto lanes);   for exclusively(); exclusive.cuh shows an Owner's calls
//             void ring(Control);
//             Self snapshot() const;              a copy for one post to use, whose loads overlap the core's own
//             Status acquire_incoming(Control);   makes what came before a signal or message visible; may wait
//             void assist(Control);               work for threads that poll, or have waited a while; never blocks
//             static unsigned longest_pause();    in ns, between looks at a ticket, where looking is cheap
//             uint64_t progress() const;          changes as posts complete, and so restarts their deadline
//             using Covers = Other;               see gpunetio/core/dispatch.cuh
//
// The core has checked bounds, ownership and earlier failures before any of them runs. A backend that
// cannot post calls Control::fail and returns Ticket::refused(). Every member of a Group makes a _together call, just
// after they have synchronised, and gets the same ticket; without that call, their leader posts alone.
//
// try_put_signal is the exception: a short cut, whose handles belonged to the queue at some earlier time. It may post only
// if the Attempt fits, a glance at its Control is clear, and the state's first word, which must differ for each connection,
// is still the Attempt's. Else it does nothing and returns Ticket::refused(), and the post goes the usual way.
#pragma once

#include <gpunetio/core/queue.cuh>

namespace gpunetio::rdma {

using gpunetio::Local;

// A peer's memory, by the route that the backend gave it at attach.
struct Target {
    uint64_t address;
    uint64_t key;
    char* mapped;  // null unless the route maps it

    GPUNETIO_DEVICE Target operator+(uint64_t bytes) const {
        return {address + bytes, key, mapped ? mapped + bytes : nullptr};
    }
};

// Stands for one posted receive.
struct Receipt {
    uint64_t value = ~uint64_t(0);

    static GPUNETIO_DEVICE constexpr Receipt refused() { return {}; }
    GPUNETIO_DEVICE constexpr bool was_refused() const { return value == ~uint64_t(0); }
};

struct Received {
    Status status;
    size_t bytes;
};

namespace detail {

using gpunetio::detail::List;
using gpunetio::detail::offers;

GPUNETIO_DETECT(put)
GPUNETIO_DETECT(signal)
GPUNETIO_DETECT(last)
GPUNETIO_DETECT(test)
GPUNETIO_DETECT(put_signal)
GPUNETIO_DETECT(put_value)
GPUNETIO_DETECT(get)
GPUNETIO_DETECT(fetch_add)
GPUNETIO_DETECT(compare_swap)
GPUNETIO_DETECT(send)
GPUNETIO_DETECT(recv)
GPUNETIO_DETECT(test_receipt)
GPUNETIO_DETECT(put_together)
GPUNETIO_DETECT(put_signal_together)
GPUNETIO_DETECT(get_together)
GPUNETIO_DETECT(acquire_incoming)
GPUNETIO_DETECT(can_be_owned)

template <class Backend, class = void>
struct has_try_put_signal {
    static constexpr bool value = false;
};
template <class Backend>
struct has_try_put_signal<Backend, decltype(void(&Backend::template try_put_signal<bool (*)()>))> {
    static constexpr bool value = true;
};

// One line of the list that the core generates for each compile.
template <uint32_t tag_, class Backend>
struct Listed {
    static constexpr uint32_t tag = tag_;
    using Type = Backend;

    static_assert(has_put<Backend>::value, "An rdma backend needs put(Control, Target, Local, uint64_t, Post).");
    static_assert(has_signal<Backend>::value, "An rdma backend needs signal(Control, Target, uint64_t, Post).");
    static_assert(has_last<Backend>::value, "An rdma backend needs last(Control), the ticket of its latest post.");
    static_assert(has_test<Backend>::value, "An rdma backend needs test(Control, Ticket), which never blocks.");
    static_assert(has_recv<Backend>::value == has_test_receipt<Backend>::value,
                  "An rdma backend needs both recv and test_receipt, or neither.");
};

}  // namespace detail
}  // namespace gpunetio::rdma

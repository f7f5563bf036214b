// Each kernel runs on two ranks. With `faulty` it breaks one rule, at the lines that end in its name; without, none.
#include <gpunetio/team.cuh>
using namespace gpunetio;

#define CASE(name)                                                                                                 \
    __device__ void name##_body(Team, rdma::Queue, Buffer, Buffer, rdma::Remote, Signal, rdma::RemoteSignal, bool); \
    extern "C" __global__ void name(Team t, Shared outbox, Shared inbox, SharedSignal signals, bool faulty) {      \
        const int peer = 1 - t.rank();                                                                             \
        name##_body(t, t.queue(peer), outbox.local(), inbox.local(), inbox.on(peer), signals.local(), signals.on(peer), faulty); \
    }                                                                                                              \
    __device__ void name##_body(Team t, rdma::Queue q, Buffer out, Buffer in, rdma::Remote far, Signal own, rdma::RemoteSignal flag, bool faulty)

#define ONE_THREAD if (threadIdx.x) return
__device__ int sink;

CASE(target_before_signal) {
    ONE_THREAD;
    if (t.rank() == 0) {
        q.wait(q.put_signal(far, out, 64, flag));  // target_before_signal
        return;
    }
    if (!faulty) q.wait_signal(own, 1);
    sink = in.ptr<int>()[3];  // target_before_signal
    q.wait_signal(own, 1);
}

CASE(too_low_a_value) {
    ONE_THREAD;
    if (t.rank() == 0) {
        q.put_signal(far, out, 64, flag);
        q.put_signal(far + 64, out, 64, flag);  // too_low_a_value
        q.flush();
        return;
    }
    __nanosleep(1000000);
    q.wait_signal(own, faulty ? 1 : 2);
    sink = in.ptr<int>()[16];  // too_low_a_value
}

// The other sender comes long after the put has been read.
CASE(another_senders_add) {
    if (t.rank() == 0 && threadIdx.x == 0) q.wait(q.put_signal(far, out, 64, flag));  // another_senders_add
    if (t.rank() == 0 && threadIdx.x == 40) {
        for (int naps = 0; naps < 30; ++naps) __nanosleep(1000000);
        t.queue(1, 1).wait(t.queue(1, 1).signal(flag));
    }
    if (t.rank() == 0) return;
    if (threadIdx.x == 0) q.wait_signal(own, faulty ? 1 : 2);
    __syncthreads();
    if (threadIdx.x == 7) sink = in.ptr<int>()[3];  // another_senders_add
    __syncthreads();
    q.wait_signal(own, 2);
}

CASE(fetched_before_ticket) {
    if (threadIdx.x || t.rank()) return;
    const Ticket ticket = q.get(out, far, 64);  // fetched_before_ticket
    if (!faulty) q.wait(ticket);
    sink = *out.ptr<int>();  // fetched_before_ticket
    q.wait(ticket);
}

CASE(source_before_ticket) {
    if (t.rank()) return;
    const Ticket first = q.put(far + 8 * threadIdx.x, out + 8 * threadIdx.x, 4);
    const Ticket second = q.put(far + 8 * threadIdx.x + 4, out + 8 * threadIdx.x + 4, 4);  // source_before_ticket
    q.wait(faulty ? first : second);
    *(out + 8 * threadIdx.x).ptr<int2>() = {1, 2};  // source_before_ticket
    q.flush();
}

CASE(signal_on_another_queue) {
    ONE_THREAD;
    if (t.rank() == 0) {
        q.put(far, out, 64);  // signal_on_another_queue
        const rdma::Queue other = t.queue(1, faulty);
        other.signal(flag), other.flush(), q.flush();
        return;
    }
    q.wait_signal(own, 1);
    sink = *in.ptr<int>();  // signal_on_another_queue
}

CASE(signal_after_get) {
    ONE_THREAD;
    if (t.rank() == 0) {
        const Ticket ticket = q.get(out, far, 64);  // signal_after_get
        if (!faulty) q.wait(ticket);
        q.wait(q.signal(flag));
        return;
    }
    q.wait_signal(own, 1);
    *in.ptr<int>() = 7;  // signal_after_get
}

CASE(no_barrier_before_post) {
    if (t.rank()) return;
    out.ptr<int>()[threadIdx.x] = 1;  // no_barrier_before_post
    if (faulty) __syncwarp();
    else __syncthreads();
    if (threadIdx.x == 0) q.wait(q.put(far, out, 4 * blockDim.x));  // no_barrier_before_post
}

CASE(no_barrier_before_signal) {
    if (t.rank() == 0) {
        q.put(far + 4 * threadIdx.x, out, 4);  // no_barrier_before_signal
        if (!faulty) __syncthreads();
        if (threadIdx.x == blockDim.x - 1) q.signal(flag);
        q.flush();
        return;
    }
    q.wait_signal(own, 1);
    sink = in.ptr<int>()[threadIdx.x];  // no_barrier_before_signal
}

CASE(two_puts) {
    if (threadIdx.x || t.rank()) return;
    q.put(far, out, 64);  // two_puts
    if (!faulty) q.signal(flag);
    q.wait(q.put(far + 60, out, 64));  // two_puts
}

CASE(refilled_inbox) {
    for (int round = 1; round <= 3; ++round) {
        if (t.rank() == 0) {
            if (!faulty) q.wait_signal(own, round - 1);
            q.wait(q.put_signal(Scope::block, far, out, 4 * blockDim.x, flag));  // refilled_inbox
        } else {
            q.wait_signal(own, round);
            sink = in.ptr<int>()[threadIdx.x];  // refilled_inbox
            __syncthreads();
            if (threadIdx.x == 0) q.wait(q.signal(flag));
        }
    }
}

CASE(refilled_after_one_barrier) {
    for (int round = 0; round < 3; ++round) {
        q.put(Scope::block, far, out, 4 * blockDim.x);  // refilled_after_one_barrier
        t.barrier();
        sink = in.ptr<int>()[threadIdx.x];  // refilled_after_one_barrier
        if (!faulty) t.barrier();
    }
    t.barrier();
}

CASE(cleared_counter) {
    ONE_THREAD;
    if (t.rank() == 0) {
        q.wait(q.fetch_add(out, far, 1));  // cleared_counter
        q.wait(q.signal(flag));
        return;
    }
    if (!faulty) q.wait_signal(own, 1);
    *in.ptr<uint64_t>() = 0;  // cleared_counter
}

CASE(value_as_a_flag) {
    ONE_THREAD;
    if (t.rank() == 0) {
        q.put(far + 64, out, 64);  // value_as_a_flag
        if (!faulty) q.signal(flag);
        q.wait(q.put_value(far, 5));
        return;
    }
    while (*in.ptr<volatile int>() != 5) __nanosleep(100);
    if (!faulty) q.wait_signal(own, 1);
    sink = in.ptr<int>()[16];  // value_as_a_flag
}

CASE(last_thread_posts) {
    if (t.rank()) return;
    out.ptr<int>()[threadIdx.x] = 1;  // last_thread_posts
    if (!faulty) __threadfence();
    if (atomicAdd(in.ptr<unsigned>(), 1) == blockDim.x - 1) q.wait(q.put(far, out, 4 * blockDim.x));  // last_thread_posts
}

CASE(copied_into_a_source) {
    if (threadIdx.x || t.rank()) return;
    const Ticket ticket = q.put(far, out, 64);  // copied_into_a_source
    if (!faulty) while (!q.test(ticket)) {}
    memcpy(out.ptr<char>() + 30, in.ptr<char>(), 100);  // copied_into_a_source
    q.flush();
}

CASE(beyond_the_end) {
    if (t.rank() == 0) out.ptr<int>()[out.size() / 4 - 1 + faulty] = 1;  // beyond_the_end
}

CASE(misaligned) {
    if (t.rank() == 0) sink = *(out + (faulty ? 2 : 4)).ptr<int>();  // misaligned
}

CASE(saturating_cast) {
    if (t.rank() == 0) sink = int(faulty ? 3e9f + threadIdx.x : 3e8f);  // saturating_cast
}

// Teams: what a kernel includes. docs/teams.md says what each call promises.
#pragma once

#include <gpunetio/team/barrier.cuh>
#include <gpunetio/team/collective.cuh>
#include <gpunetio/team/packets.cuh>
#include <gpunetio/team/shared.cuh>
#include <gpunetio/team/transfers.cuh>

namespace gpunetio {

class Team {
public:
    static constexpr const char* kHandleName = "Team";
    gpunetio_team raw = {};

    GPUNETIO_DEVICE int rank() const { return raw.rank; }
    GPUNETIO_DEVICE int size() const { return raw.size; }
    GPUNETIO_DEVICE int queues() const { return raw.user_queues; }  // to each rank

    GPUNETIO_DEVICE bool alive(int rank) const {
        bool is_alive = unsigned(rank) < raw.size;
#pragma unroll 1
        for (int index = 0; is_alive && index < raw.queues_per_peer; ++index) is_alive = teams::queue_to(raw, rank, index).status() != Status::error;
        return is_alive;
    }

    GPUNETIO_DEVICE uint32_t& stamp_word() { return raw.queues.stamp; }

    // To any rank, this one included. One that is out of range gives an empty queue, and the launch raises.
    GPUNETIO_DEVICE rdma::Queue queue(int rank, int index = 0) const {
        if (unsigned(rank) < raw.size && unsigned(index) < raw.user_queues) return Span<rdma::Queue>{raw.queues}[rank * raw.queues_per_peer + index];
        teams::fail_launch(raw.state, raw.queues.stamp, GPUNETIO_TEAM_POST, 0, teams::Fault::of(GPUNETIO_TEAM_FAULT_NO_SUCH_RANK, raw.rank));
        return {};
    }

    // One whole block of each rank makes the calls below, and all of its threads get the same result.

    // Every rank's puts have landed.
    GPUNETIO_DEVICE Status barrier(Timeout timeout = {}, Site site = Site::here()) const { return teams::barrier::arrive_and_wait(raw, timeout, site); }
    GPUNETIO_DEVICE void arrive(Site site = Site::here()) const { teams::barrier::arrive(raw, site); }
    // For the latest arrival. After a timeout it may be called again.
    GPUNETIO_DEVICE Status wait(Timeout timeout = {}, Site site = Site::here()) const { return teams::barrier::wait(raw, timeout, site); }

    template <class T>
    GPUNETIO_DEVICE Status all_reduce(T* out, const T* x, size_t count, Reduce op = Reduce::sum, Timeout timeout = {}, Site site = Site::here()) const {
        return reduce<T>(describe<T>(GPUNETIO_TEAM_ALL_REDUCE, out, x, count), op, timeout, site);
    }
    template <class T>
    GPUNETIO_DEVICE Status all_reduce(T* data, size_t count, Reduce op = Reduce::sum, Timeout timeout = {}, Site site = Site::here()) const {
        return all_reduce<T>(data, data, count, op, timeout, site);
    }
    template <class T>
    GPUNETIO_DEVICE Status all_reduce(Shared data, size_t count, Reduce op = Reduce::sum, Timeout timeout = {}, Site site = Site::here()) const {
        T* const items = data.local().ptr<T>();
        return reduce<T>(within(describe<T>(GPUNETIO_TEAM_ALL_REDUCE, items, items, count), data, 1), op, timeout, site);
    }

    // `x` has `count` elements for each rank.
    template <class T>
    GPUNETIO_DEVICE Status reduce_scatter(T* out, const T* x, size_t count, Reduce op = Reduce::sum, Timeout timeout = {}, Site site = Site::here()) const {
        return reduce<T>(describe<T>(GPUNETIO_TEAM_REDUCE_SCATTER, out, x, count), op, timeout, site);
    }
    template <class T>
    GPUNETIO_DEVICE Status reduce_scatter(Buffer out, Shared x, size_t count, Reduce op = Reduce::sum, Timeout timeout = {}, Site site = Site::here()) const {
        teams::Arguments given = within(describe<T>(GPUNETIO_TEAM_REDUCE_SCATTER, out.ptr<T>(), x.local().ptr<T>(), count), x, size());
        if (given.request.bytes > out.size()) given.request.fault = GPUNETIO_TEAM_FAULT_RANGE;
        return reduce<T>(given, op, timeout, site);
    }

    template <class T>
    GPUNETIO_DEVICE Status all_gather(T* out, const T* x, size_t count, Timeout timeout = {}, Site site = Site::here()) const {
        return move(describe<T>(GPUNETIO_TEAM_ALL_GATHER, out, x, count), timeout, site);
    }
    // Rank r gives the `bytes` at r * bytes.
    GPUNETIO_DEVICE Status all_gather(Shared data, size_t bytes, Timeout timeout = {}, Site site = Site::here()) const {
        char* const parts = data.local().ptr<char>();
        return move(within(describe<char>(GPUNETIO_TEAM_ALL_GATHER, parts, parts + rank() * bytes, bytes), data, size()), timeout, site);
    }

    template <class T>
    GPUNETIO_DEVICE Status broadcast(T* data, size_t count, int root, Timeout timeout = {}, Site site = Site::here()) const {
        return move(from_root(describe<T>(GPUNETIO_TEAM_BROADCAST, data, data, count), root), timeout, site);
    }
    GPUNETIO_DEVICE Status broadcast(Shared data, size_t bytes, int root, Timeout timeout = {}, Site site = Site::here()) const {
        char* const items = data.local().ptr<char>();
        return move(from_root(within(describe<char>(GPUNETIO_TEAM_BROADCAST, items, items, bytes), data, 1), root), timeout, site);
    }

    // Both have `count` elements for each rank.
    template <class T>
    GPUNETIO_DEVICE Status all_to_all(T* dst, const T* src, size_t count, Timeout timeout = {}, Site site = Site::here()) const {
        return move(describe<T>(GPUNETIO_TEAM_ALL_TO_ALL, dst, src, count), timeout, site);
    }
    // Rank r gets the next `sent[r]` rows of `src`. They arrive in rank order with no gaps, `received[r]` from rank r.
    template <class Count>
    GPUNETIO_DEVICE Status all_to_all(Shared dst, Buffer src, size_t row_bytes, const Count* sent, Count* received,
                                      Timeout timeout = {}, Site site = Site::here()) const {
        static_assert(Count(0.5) == 0 && (sizeof(Count) == 4 || sizeof(Count) == 8), "Counts are integers of 32 or 64 bits.");
        teams::Arguments given = within(describe<char>(GPUNETIO_TEAM_ALL_TO_ALL_COUNTED, dst.local().ptr<char>(), src.ptr<char>(), row_bytes), dst, 0);
        if (!row_bytes || !sent || !received) given.request.fault = GPUNETIO_TEAM_FAULT_COUNTS;
        else given.request.source_rows = src.size() / row_bytes, given.request.target_rows = dst.size() / row_bytes;
        given.request.sent_width = given.request.received_width = sizeof(Count);
        given.sent_counts = reinterpret_cast<uint64_t>(sent), given.received_counts = reinterpret_cast<uint64_t>(received);
        return move(given, timeout, site);
    }

    // Only those two ranks make these calls. A send returns once its bytes have been received.
    template <class T>
    GPUNETIO_DEVICE Status send(const T* x, size_t count, int rank, unsigned tag = 0, Timeout timeout = {}, Site site = Site::here()) const {
        return transfer(x, count, rank, tag, true, timeout, site);
    }
    template <class T>
    GPUNETIO_DEVICE Status recv(T* x, size_t count, int rank, unsigned tag = 0, Timeout timeout = {}, Site site = Site::here()) const {
        return transfer<T>(x, count, rank, tag, false, timeout, site);
    }

private:
    static constexpr uint64_t kMostBytes = uint64_t(1) << 48;

    template <class T>
    static GPUNETIO_DEVICE teams::Arguments describe(gpunetio_team_kind kind, T* out, const T* x, size_t count) {
        teams::Arguments given = {{count * sizeof(T)}, reinterpret_cast<uint64_t>(x), reinterpret_cast<uint64_t>(out)};
        given.request.kind = kind, given.request.nan = teams::kNaNByte<T>;
        if (count > kMostBytes / sizeof(T) || (count && !(out && x))) given.request.fault = GPUNETIO_TEAM_FAULT_RANGE;
        return given;
    }

    // `memory` must hold so many times the request's bytes.
    GPUNETIO_DEVICE teams::Arguments within(teams::Arguments given, const Shared& memory, unsigned parts) const {
        gpunetio_team_request& request = given.request;
        if (request.bytes * parts > memory.size()) request.fault = GPUNETIO_TEAM_FAULT_RANGE;
        if (request.kind > GPUNETIO_TEAM_REDUCE_SCATTER) request.nan = uint8_t(memory.raw.nan);
        else if (memory.raw.team == raw.state && memory.raw.number)
            request.identity = uint64_t(memory.raw.number) << 40 ^ memory.raw.own.offset, request.remotes = memory.raw.remotes.items,
            request.offset = memory.raw.own.offset;
        return given;
    }

    GPUNETIO_DEVICE teams::Arguments from_root(teams::Arguments given, int root) const {
        if (unsigned(root) < raw.size) given.request.root = uint16_t(root);
        else given.request.fault = GPUNETIO_TEAM_FAULT_NO_SUCH_RANK;
        return given;
    }

    template <class T>
    GPUNETIO_DEVICE Status reduce(teams::Arguments given, Reduce op, Timeout timeout, Site site) const {
        using namespace teams;
        if (kIsBool<T> && op != Reduce::avg) op = op == Reduce::sum ? Reduce::max : op == Reduce::prod ? Reduce::min : op;
        given.request.type = Element<T>::kType, given.request.op = uint8_t(op);
        if (Element<T>::kType >= GPUNETIO_TEAM_TYPE_FLOAT64 && arithmetic::is_bitwise(op)) given.request.fault = GPUNETIO_TEAM_FAULT_OPERATION;
        // Its trip overlaps those that entering takes.
        if (const uint64_t at = Lanes::thread_in_block() * sizeof(uint64_t); at < given.request.bytes && !given.request.fault)
            platform::prefetch(platform::pointer<char>(given.source + at));
        enter(raw, given, timeout, site);
        if (given.request.kind != GPUNETIO_TEAM_ALL_REDUCE || !packets::can_carry(given.request.bytes)) return leave(run_pipeline<true>());
        return packets::run<false>(Element<T>::kType, op);
    }

    GPUNETIO_DEVICE Status move(const teams::Arguments& given, Timeout timeout, Site site) const {
        teams::enter(raw, given, timeout, site);
        return teams::leave(teams::run_pipeline<false>());
    }

    template <class T>
    GPUNETIO_DEVICE Status transfer(const T* x, size_t count, int rank, unsigned tag, bool is_send, Timeout timeout, Site site) const {
        __shared__ teams::transfers::Progress one;
        const bool is_sound = count <= kMostBytes / sizeof(T) && (x || !count);
        __syncthreads();  // every thread has written what is sent, and has left the last call
        if (teams::leads_block())
            one.given = {reinterpret_cast<uint64_t>(x), is_sound ? count * sizeof(T) : 0, tag, 0, uint16_t(teams::least(unsigned(rank), raw.size)), 0,
                         is_send, teams::kNaNByte<T>, uint8_t(is_sound ? GPUNETIO_TEAM_FAULT_NONE : GPUNETIO_TEAM_FAULT_RANGE)};
        teams::load_context(raw, timeout, site);
        __syncthreads();
        return teams::transfers::run(&one, 1);
    }
};

}  // namespace gpunetio

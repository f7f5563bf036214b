// The kernels behind a link. Each transfer is one launch, and a link's launches run one at a time.
#include <gpunetio/pages/moving.cuh>
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

// In the executor's memory, as link/_route.py packs it.
struct End {
    uint64_t sent;  // bytes of notices
    uint64_t ring_bytes;
    rdma::Queue queue;
    Span<Buffer> arrays;
    Span<rdma::Remote> far_arrays;
    Buffer outbox;
    Buffer far_taken;  // in host memory: the peer's count of the bytes that it has read, when we last looked
    rdma::Remote far_inbox, far_status;
    rdma::RemoteSignal far_arrived;
};

struct Route {
    static constexpr const char* kHandleName = "link::Route";
    End* end;
    uint32_t stamp;
    uint32_t padding;

    GPUNETIO_DEVICE rdma::Queue queue() const {
        rdma::Queue stamped = end->queue;
        detail::stamp_handle(stamped, stamp, 0);
        return stamped;
    }
};

struct Request {
    pages::Plan plan;
    uint64_t notice, notice_bytes;  // a record in host memory, of whole words; none has 0 bytes
    uint64_t patience_ns;           // for room in the peer's inbox
};

GPUNETIO_DEVICE bool await_room(Route route, const Request& request) {
    using namespace platform;
    End& end = *route.end;
    const rdma::Queue queue = route.queue();
    auto is_full = [&] {
        return end.sent + request.notice_bytes - load<platform::system>(end.far_taken.ptr<uint64_t>()) > end.ring_bytes;
    };
    for (uint64_t start = now_ns(), looks = 0; is_full(); ++looks) {
        if (looks && now_ns() - start > request.patience_ns) {
            request.plan.refuse(route.stamp, GPUNETIO_PAGES_NO_ROOM, request.patience_ns, end.ring_bytes);
            request.plan.state()->fault = 0;  // every other block has ended
            return false;
        }
        if (looks) pause(100000);
        if (queue.wait(queue.get(end.far_taken, end.far_status, sizeof(uint64_t))) != Status::ok) return false;
        if (queue.status() != Status::ok) return false;
    }
    return true;
}

// The last block calls it. A record never wraps: the inbox has room for the longest past its ring's end.
inline GPUNETIO_OUTLINED void conclude(Route route, Request request, bool kernels_copy) {
    End& end = *route.end;
    for (uint64_t i = threadIdx.x; i < request.notice_bytes / sizeof(uint64_t); i += blockDim.x)
        end.outbox.ptr<uint64_t>()[i] = platform::pointer<const uint64_t>(request.notice)[i];
    const rdma::Queue queue = route.queue();
    const Group block(Scope::block);
    block.sync();
    if (!request.notice_bytes) {
        // A copy checks the peer's keys only as it starts. This fails a transfer that outlived the peer's close.
        if (kernels_copy && block.is_leader()) queue.get(end.far_taken, end.far_status, 0);
        return;
    }
    if (!block.led([&] { return await_room(route, request); })) return;
    const Ticket ticket = queue.put_signal(Scope::block, end.far_inbox + end.sent % end.ring_bytes, end.outbox,
                                           request.notice_bytes, end.far_arrived, request.notice_bytes);
    block.sync();  // all have read `sent`
    if (block.is_leader() && queue.wait(ticket) == Status::ok) end.sent += request.notice_bytes;
}

template <bool is_put, bool kernels_copy>
GPUNETIO_DEVICE void transfer(Route route, const Request& request) {
    const rdma::Queue queue = route.queue();
    const Span<Buffer> arrays = route.end->arrays;
    const Span<rdma::Remote> far_arrays = route.end->far_arrays;
    auto post = [&](pages::Piece piece, auto... scope) {
        const Buffer near = arrays[piece.array];
        const rdma::Remote far = far_arrays[piece.array];
        if constexpr (is_put) return queue.put(scope..., far + piece.dst, near + piece.src, piece.bytes);
        else return queue.get(scope..., near + piece.dst, far + piece.src, piece.bytes);
    };
    if (pages::lists_are_sound(request.plan, route.stamp)) {
        if constexpr (kernels_copy) pages::post_by_warps(request.plan, queue, [&](pages::Piece piece) { return post(piece, Scope::warp); });
        else pages::post_runs(request.plan, queue, post);
    }
    if (pages::finish(request.plan, queue)) conclude(route, request, kernels_copy);
}

extern "C" __global__ void put_pages(Route route, Request request) { transfer<true, KERNELS_COPY>(route, request); }
extern "C" __global__ void get_pages(Route route, Request request) { transfer<false, KERNELS_COPY>(route, request); }

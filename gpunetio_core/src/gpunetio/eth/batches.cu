// The kernels behind rx.batches().
#include <gpunetio/stream/intake.cuh>

using namespace gpunetio;
using namespace gpunetio::stream;

namespace {

// A datagram's payload, or all that follows any other frame's Ethernet header and tags.
__device__ eth::Bytes payload_of(const eth::Packet& packet) {
    const eth::Bytes frame = packet.frame();
    const eth::Layers layers = packet.layers();
    const eth::Extent udp = eth::find_udp_payload(frame.data(), uint32_t(frame.size()), uint32_t(packet.wire_size()), layers);
    return udp.offset ? frame.slice(udp.offset, udp.bytes) : frame.slice(layers.network ? layers.network : frame.size());
}

}  // namespace

// Adds to the `count` packets of a stage, of which `used` bytes are taken, for at most `slice_ns`.
extern "C" __global__ void __launch_bounds__(kThreads) gpunetio_gather(eth::Receiver rx, gpunetio_stream_stage stage, uint32_t flags,
                                                                       uint64_t slice_ns, uint32_t count, uint64_t used) {
    __shared__ uint64_t places[kRound];  // each payload's size, and then its offset
    __shared__ Backlog backlog;
    __shared__ uint64_t round_bytes;
    __shared__ uint32_t taken, longest;
    __shared__ bool is_overdue;
    const Intake intake(rx, stage.copies);
    const uint64_t start = platform::now_ns();
    gpunetio_stream_batch_report report{{0, 0, 0, count}, used};
    gpunetio_stream_outcome& outcome = report.outcome;
    for (bool goes_on = true; goes_on;) {
        if (threadIdx.x == 0) {
            do backlog = intake.look(flags), is_overdue = platform::now_ns() - start >= slice_ns;
            while (!backlog.count && !backlog.has_ended && !is_overdue && (platform::pause(kIdleNs), true));
        }
        __syncthreads();
        auto* const rows = platform::pointer<gpunetio_stream_row>(stage.rows) + outcome.ready;
        const uint32_t room = stage.packets - outcome.ready < kRound ? stage.packets - outcome.ready : kRound;
        const uint32_t wanted = backlog.count < room ? backlog.count : room;
        for (uint32_t i = threadIdx.x; i < wanted; i += blockDim.x) {
            const eth::Packet packet = intake.packet(backlog.first + i);
            const eth::Bytes payload = payload_of(packet);
            rows[i] = {0, packet.time(), uint32_t(places[i] = payload.size())};
            intake.transfer(i) = {0, reinterpret_cast<uint64_t>(payload.data()), payload.size()};
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            uint64_t end = report.used;
            uint32_t i = 0, most = 0;
            for (; i < wanted && end + places[i] <= stage.bytes; ++i) {
                const uint32_t bytes = uint32_t(places[i]);
                places[i] = end, end += (bytes + 15) / 16 * 16, most = bytes > most ? bytes : most;
            }
            taken = i, longest = most, round_bytes = end - report.used;
        }
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < taken; i += blockDim.x) intake.transfer(i).dst = stage.payloads + (rows[i].offset = places[i]);
        __syncthreads();
        outcome.left_copies = !intake.copy_by_block(backlog.first, taken, longest, round_bytes);
        outcome.ready += taken, outcome.consumed += taken, outcome.has_ended = backlog.has_ended && !backlog.count;
        report.used += round_bytes, report.longest = longest > report.longest ? longest : report.longest;
        report.is_full = taken < wanted || outcome.ready == stage.packets;
        goes_on = !outcome.left_copies && !outcome.has_ended && !report.is_full && !is_overdue &&
                  !(flags & GPUNETIO_STREAM_ENDS_AT_FIRST);
        __syncthreads();
    }
    if (threadIdx.x) return;
    if (outcome.has_ended) intake.note_end();
    *platform::pointer<gpunetio_stream_batch_report>(stage.report) = report;
}

extern "C" __global__ void __launch_bounds__(kThreads) gpunetio_copy_rest(eth::Receiver rx, uint64_t copies) {
    Intake(rx, copies).copy_by_grid();
}

// Lays a stage's payloads out in rows of the longest.
extern "C" __global__ void __launch_bounds__(kThreads) gpunetio_spread(gpunetio_stream_stage stage, uint32_t count, uint32_t longest,
                                                                       uint8_t* payloads, int32_t* sizes, int64_t* times) {
    const Share warp = warp_in_grid();
    for (uint32_t i = warp.rank; i < count; i += warp.members) {
        const gpunetio_stream_row row = platform::pointer<gpunetio_stream_row>(stage.rows)[i];
        const uint64_t to = reinterpret_cast<uint64_t>(payloads) + uint64_t(i) * longest;
        copy_pieces({to, stage.payloads + row.offset, row.bytes}, 0, row.bytes / kPieceBytes + 1);
        if (row.bytes < longest) clear(to + row.bytes, longest - row.bytes);
        if (platform::lane() == 0) sizes[i] = row.bytes, times[i] = row.time;
    }
}

// The kernel behind tx.send_array().
#include <gpunetio/stream/intake.cuh>

using namespace gpunetio;
using namespace gpunetio::stream;

constexpr uint32_t kFrames = 128;  // in each half of the stage. _sending.py has it too
constexpr uint64_t kLeadNs = 50000, kCatchUpNs = 1000000;

// One block builds frames in one half of `stage` while the other half's leave. A frame starts `lead` bytes into its slot,
// and has `link_bytes` of Ethernet, IP and UDP headers. `next_time` carries the pace from one call to the next.
extern "C" __global__ void __launch_bounds__(kThreads)
    send_array(eth::Sender tx, eth::Flow flow, const uint8_t* data, uint64_t bytes, uint32_t payload_bytes, const uint8_t* headers,
               uint32_t header_bytes, uint32_t header_stride, double ns_per_byte, Buffer stage, uint32_t lead, uint32_t link_bytes,
               uint64_t* next_time) {
    __shared__ bool may_build;
    const uint64_t packets = (bytes + payload_bytes - 1) / payload_bytes, slot_bytes = stage.size() / (2 * kFrames);
    const uint32_t before = link_bytes + header_bytes;
    Ticket last_of_other_half{0}, last_of_this_half{0};
    uint64_t start = 0;
    for (uint64_t first = 0; first < packets; first += kFrames) {
        const uint32_t count = packets - first < kFrames ? uint32_t(packets - first) : kFrames;
        auto frame = [&](uint32_t i) { return stage + ((first + i) % (2 * kFrames) * slot_bytes + lead); };
        auto size = [&](uint32_t i) { return first + i + 1 < packets ? payload_bytes : bytes - (first + i) * payload_bytes; };
        if (threadIdx.x == 0) may_build = tx.wait(last_of_this_half) == Status::ok && tx.status() == Status::ok;
        __syncthreads();
        if (!may_build) return;

        const Share warp = warp_in_block();
        for (uint32_t i = warp.rank; i < count; i += warp.members) {
            const uint64_t at = reinterpret_cast<uint64_t>(frame(i).ptr<uint8_t>());
            const uint64_t header = reinterpret_cast<uint64_t>(headers) + (first + i) * header_stride;
            copy_pieces({at + link_bytes, header, header_bytes}, 0, header_bytes / kPieceBytes + 1);
            const uint64_t payload = reinterpret_cast<uint64_t>(data) + (first + i) * payload_bytes;
            copy_pieces({at + before, payload, size(i)}, 0, payload_bytes / kPieceBytes + 1);
        }
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
            const eth::Draft draft = eth::write_udp({frame(i).ptr<uint8_t>(), before + size(i)}, flow, header_bytes + size(i));
            if (flow.ip_version == 6) eth::set_checksums(draft.frame);
        }
        __syncthreads();
        if (threadIdx.x) continue;

        if (ns_per_byte && !first) {
            const uint64_t now = tx.now();
            start = *next_time + kCatchUpNs > now ? *next_time : now + kLeadNs;
        }
        last_of_this_half = last_of_other_half;
        for (uint32_t i = 0; i < count; ++i) {
            const Post when = i % 16 == 15 || i + 1 == count ? Post::now : Post::defer;
            const uint64_t time = start + uint64_t(ns_per_byte * double((first + i) * payload_bytes));
            last_of_other_half = ns_per_byte ? tx.send_at(time, frame(i), before + size(i), when) : tx.send(frame(i), before + size(i), when);
        }
    }
    if (threadIdx.x) return;
    if (start) *next_time = start + uint64_t(ns_per_byte * double(bytes));
    tx.flush();
}

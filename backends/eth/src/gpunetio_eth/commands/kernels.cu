// The kernels of `gpunetio capture` and `gpunetio replay`. Each sends a receiver's packets on, in their order.
#include <gpunetio/eth.cuh>
using namespace gpunetio;

// What a target is, and what became of a packet. transfer.py has both lists.
enum Target { kFile, kInterface, kUdpPort, kUdpHost, kFileOfPorts };
enum Outcome { kCarried, kRunt, kTooLong, kNotUdp, kFirstFragment };

namespace {

constexpr unsigned kMostThreads = 128;
constexpr size_t kLongestDatagram = 65507;

__device__ Outcome judge(const eth::Packet& p, int target, uint32_t mtu) {
    size_t bytes = p.frame().size();
    if (bytes < GPUNETIO_ETH_HEADER_BYTES) return kRunt;
    if (target == kFile || target == kFileOfPorts) return kCarried;

    eth::Packet held(p.frame());  // judged by the bytes that there are, whatever was on the wire
    eth::Layers layers = held.layers();
    constexpr uint32_t kTwoTags = GPUNETIO_ETH_HEADER_BYTES + 8;
    uint32_t header = layers.network && layers.network < kTwoTags ? layers.network : kTwoTags;
    if (target == kInterface) return bytes > mtu + header ? kTooLong : kCarried;

    eth::Bytes udp = held.udp_header();
    if (udp.empty() || layers.more_fragments || (target == kUdpHost && !udp.be<uint16_t>(2))) return kNotUdp;
    return bytes > mtu + kTwoTags || held.udp_payload().size() > kLongestDatagram ? kTooLong : kCarried;
}

// `tally` has the bytes carried, and then a count for each other outcome.
__device__ void record(unsigned long long* tally, Outcome outcome, const eth::Packet& p) {
    atomicAdd(tally + outcome, (unsigned long long)(outcome == kCarried ? p.frame().size() : 1));
}

// Gives times since the first packet, which never go back: by the file's own gaps, or by a rate.
struct Schedule {
    // A small step back is two queues' packets out of order. A large one is another capture, or a clock being set.
    static constexpr uint64_t kDisorderNs = 10000000;
    static constexpr double kLongestNs = 4e18;
    const double file_gaps, ns_per_packet, ns_per_byte;
    uint64_t latest = 0, packets = 0, bytes = 0;
    double in_file = 0;

    // `size` is 0 for a packet that is skipped.
    __device__ uint64_t advance(uint64_t time, uint32_t size, bool is_first) {
        if (is_first || (time < latest && latest - time > kDisorderNs)) latest = time;
        if (time > latest) in_file += double(time - latest), latest = time;
        const double elapsed = file_gaps * in_file + ns_per_packet * double(packets) + ns_per_byte * double(bytes);
        packets += size != 0, bytes += size;
        return uint64_t(elapsed < kLongestNs ? elapsed : kLongestNs);
    }
};

}  // namespace

// As fast as they come. Packets after the first `count` are thrown away, so that the ring reports no drops for them.
extern "C" __global__ void forward(eth::Receiver rx, eth::Sender tx, int target, uint32_t mtu, bool with_times,
                                   uint64_t count, unsigned long long* tally) {
    for (eth::Packet p : rx.each(Timeout::never())) {
        if (p.index() >= count) continue;
        Outcome outcome = judge(p, target, mtu);
        eth::Turn turn = tx.in_turn(p.index());
        Ticket ticket = outcome != kCarried ? turn.skip() : with_times ? turn.send_at(p.time(), p) : turn.send(p);
        if (ticket.was_refused()) break;
        record(tally, outcome, p);
        if (target == kFileOfPorts && p.layers().more_fragments) record(tally, kFirstFragment, p);
    }
    tx.flush();
}

// On schedule, from one block. In each round its threads take a packet each, the first works out their
// times, and each is posted once it is due within `lead` nanoseconds. So no wait on the sender spans a long gap.
extern "C" __global__ void pace(eth::Receiver rx, eth::Sender tx, int target, uint32_t mtu, double file_gaps,
                                double ns_per_packet, double ns_per_byte, uint64_t lead, unsigned long long* tally) {
    __shared__ uint64_t times[kMostThreads];  // the file's, and then those at which to send
    __shared__ uint32_t sizes[kMostThreads];
    __shared__ unsigned taken, ready;
    __shared__ bool is_over;
    const bool leads = threadIdx.x == 0;
    Schedule schedule{file_gaps, ns_per_packet, ns_per_byte};
    uint64_t start = 0;
    if (leads) taken = 0, is_over = false;
    __syncthreads();

    for (uint64_t first = 0; !is_over;) {
        // Long frames may fill the ring before every thread has one, so none waits for long.
        eth::HeldPacket p = rx.receive(Timeout::ms(1));
        const unsigned place = p ? unsigned(p.index() - first) : kMostThreads;
        const Outcome outcome = p ? judge(p, target, mtu) : kRunt;
        if (p) times[place] = p.time(), sizes[place] = outcome == kCarried ? p.frame().size() : 0, atomicAdd(&taken, 1u);
        __syncthreads();

        const unsigned count = taken;
        if (leads) {
            if (!first) start = tx.now() + lead;
            for (unsigned i = 0; i < count; ++i) times[i] = start + schedule.advance(times[i], sizes[i], first + i == 0);
        }
        for (unsigned posted = 0; posted < count;) {
            if (leads) {
                uint64_t horizon = tx.sleep_until(times[posted] - lead) == Status::ok ? tx.now() + lead : ~uint64_t(0);
                unsigned due = posted;
                while (due < count && times[due] <= horizon) ++due;  // all of them, if the sender would refuse them
                ready = due;
            }
            __syncthreads();
            if (place >= posted && place < ready) {
                eth::Turn turn = tx.in_turn(p.index());
                Ticket ticket = outcome == kCarried ? turn.send_at(times[place], p) : turn.skip();
                if (!ticket.was_refused()) record(tally, outcome, p);
            }
            posted = ready;
            __syncthreads();
        }
        first += count;
        p.release();
        __syncthreads();  // everyone has read `taken`
        if (leads) taken = 0, is_over = rx.status() != Status::ok || tx.status() != Status::ok;
        __syncthreads();
    }
    if (leads) tx.flush();
}

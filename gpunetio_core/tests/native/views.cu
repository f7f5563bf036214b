// Says what the header views and the filters make of frames. test_eth_views.py has the same structs.
#include <gpunetio/eth/filter.h>
#include <gpunetio/eth/packet.cuh>
using namespace gpunetio;

struct Case {
    uint32_t offset, size, wire_size;
};

struct Seen {
    int32_t vlan, ethertype, ip_version;
    uint32_t ip[2], udp_header[2], udp_payload[2];  // an offset and a size; zeros for no view
    uint32_t matches;                               // a bit for each filter
    uint32_t last_word, past_the_end;               // read through the payload's view
};

__device__ void place(eth::Bytes view, const uint8_t* frame, uint32_t* extent) {
    extent[0] = view.data() ? view.data() - frame : 0, extent[1] = view.size();
}

__device__ Seen look(const uint8_t* frame, Case one, const uint8_t* filters, size_t filters_bytes) {
    eth::Packet packet(eth::Frame{reinterpret_cast<uint64_t>(frame), one.size, one.wire_size, 0}, 0);
    eth::Layers layers = packet.layers();
    eth::Bytes payload = packet.udp_payload();
    Seen seen = {layers.vlan, layers.ethertype, layers.ip_version};
    place(packet.ip(), frame, seen.ip);
    place(packet.udp_header(), frame, seen.udp_header);
    place(payload, frame, seen.udp_payload);
    constexpr size_t kFilterBytes = 1024;
    for (unsigned i = 0; i < filters_bytes / kFilterBytes; ++i)
        seen.matches |= eth::matches(*reinterpret_cast<const gpunetio_eth_filter*>(filters + i * kFilterBytes), frame, one.size) << i;
    seen.last_word = payload.be<uint32_t>(payload.size() - 4);
    seen.past_the_end = payload.be<uint32_t>(payload.size() - 3) | payload.be<uint8_t>(payload.size());
    return seen;
}

#ifndef GUARDED
extern "C" __global__ void views(Buffer frames, Buffer cases, Buffer filters, Buffer seen) {
    for (size_t i = threadIdx.x; i < cases.size() / sizeof(Case); i += blockDim.x) {
        Case one = cases.ptr<Case>()[i];
        seen.ptr<Seen>()[i] = look(frames.ptr<uint8_t>() + one.offset, one, filters.ptr<uint8_t>(), filters.size());
    }
}

// Each step is six words: a slice of `to`, a slice of `from`, and an offset in each.
extern "C" __global__ void edit(Buffer to, Buffer from, const uint64_t* steps, unsigned count, uint64_t* results) {
    for (; count--; steps += 6, results += 4) {
        eth::Bytes target = eth::Bytes(to).slice(steps[0], steps[1]);
        eth::Bytes source = eth::Bytes(from).slice(steps[2], steps[3]);
        results[0] = eth::copy(target, source);
        results[1] = target.be<uint64_t>(steps[4]);
        results[2] = source.be<int16_t>(steps[5]);
        results[3] = target.set_be(steps[4], -1.5f);
    }
}
#endif

"""One kernel writes UDP frames to a capture, and another counts their bytes."""

import tempfile

import gpunetio

SOURCE = r"""
#include <gpunetio/eth.cuh>
using namespace gpunetio;

extern "C" __global__ void greet(eth::Sender tx, eth::Flow flow) {
    uint8_t room[128];
    eth::Draft draft = eth::write_udp(eth::Bytes(room, sizeof room), flow, 4);
    draft.payload.set_be<uint32_t>(0, threadIdx.x);
    eth::set_checksums(draft.frame);
    tx.wait(tx.send(draft.frame));
}

extern "C" __global__ void count(eth::Receiver rx, unsigned* bytes) {
    for (eth::Packet p : rx.each())                // each is this thread's until its next turn
        atomicAdd(bytes, unsigned(p.udp_payload().size()));
}
"""


def main(capture):
    with gpunetio.open("eth", sink=capture) as dev:
        flow = gpunetio.eth.Flow("192.0.2.1:5000", "239.1.2.3:4991", vlan=7)
        gpunetio.compile(SOURCE, dev).greet(1, 100, (dev.sender(), flow)).wait()

    with gpunetio.open("eth", source=capture) as dev:  # or "udp://239.1.2.3:4991", or "ens1f0"
        rx, total = dev.receiver(udp_port=4991), dev.alloc(1, "uint32")
        gpunetio.compile(SOURCE, dev).count(1, 64, (rx, total)).wait()
        print(total.read()[0], "bytes;", rx.stats())
        assert total.read()[0] == 400


with tempfile.TemporaryDirectory() as folder:
    main(f"{folder}/greetings.pcap")

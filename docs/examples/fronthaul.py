"""Sends 14 symbols in each 500 us slot, each at its own time, as eCPRI messages with made-up samples.

    python fronthaul.py --to ens1f0 --mac 02:00:00:00:00:02 --vlan 7    # or --to udp://127.0.0.1:5000
    python fronthaul.py --sink slots.pcap

A capture records each frame's set time. With no arguments, this writes one and checks those times.
Wireshark decodes the samples once its O-RAN settings for the downlink say 16 bits and no compression.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import gpunetio
from gpunetio.eth import Flow

SOURCE = r"""
#include <gpunetio/eth.cuh>
using namespace gpunetio;

constexpr uint16_t kEcpri = 0xaefe;
constexpr int kSymbols = 14, kSubcarriers = 288, kMessageBytes = 16 + 4 * kSubcarriers;
constexpr uint64_t kSlotNs = 500000, kLeadNs = 4 * kSlotNs;

// A thread for each symbol of a slot.
extern "C" __global__ void transmit(eth::Sender tx, eth::Flow flow, uint64_t start, uint32_t slots) {
    __shared__ uint8_t rooms[kSymbols][kMessageBytes + 80];
    const uint32_t symbol = threadIdx.x;
    eth::Bytes room(rooms[symbol], sizeof rooms[symbol]);
    eth::Draft draft = flow.ip_version ? eth::write_udp(room, flow, kMessageBytes)
                                       : eth::write_ethernet(room, flow, kEcpri, kMessageBytes);
    for (uint32_t slot = 0; slot < slots; ++slot) {
        const uint64_t slot_start = start + slot * kSlotNs, number = uint64_t(slot) * kSymbols + symbol;
        if (tx.sleep_until(slot_start - kLeadNs) != Status::ok) return;  // a radio's samples exist no sooner

        draft.payload.set_be<uint32_t>(0, 0x10000000 | (kMessageBytes - 4));  // revision 1, IQ data, and its size
        draft.payload.set_be<uint32_t>(4, uint8_t(number) << 8 | 0x80);       // antenna 0, and the sequence number
        // As O-RAN counts time: downlink and version 1, then the frame, subframe, slot and symbol.
        const uint32_t frame = slot / 20 % 256, subframe = slot / 2 % 10;
        draft.payload.set_be<uint32_t>(8, 0x90000000 | frame << 16 | subframe << 12 | (slot % 2) << 6 | symbol);
        draft.payload.set_be<uint32_t>(12, kSubcarriers / 12);                // one section, of this many blocks
        for (int k = 0; k < 2 * kSubcarriers; ++k)
            draft.payload.set_be<int16_t>(16 + 2 * k, (number + k) % 3 ? 8192 : -8192);
        if (flow.ip_version) eth::set_checksums(draft.frame);

        // Frames leave in order, so the threads take turns. A send of Bytes copies them: the room is free at once.
        tx.in_turn(number).send_at(slot_start + symbol * kSlotNs / kSymbols, draft.frame);
    }
    tx.flush();
}

extern "C" __global__ void read_times(eth::Receiver rx, uint64_t* times, uint64_t count) {
    for (eth::Packet p : rx.each())
        if (p.index() < count) times[p.index()] = p.time();
}
"""
SYMBOLS, SLOT_NS = 14, 500_000


def transmit(flow, slots, **where):
    with gpunetio.open("eth", **where) as dev:
        module, tx = gpunetio.compile(SOURCE, dev), dev.sender()
        start = (dev.now() // SLOT_NS + 100) * SLOT_NS  # leaves time for the launch
        module.transmit(1, SYMBOLS, (tx, flow, start, slots)).wait()
        stats = tx.stats()
        print(f"{stats.sent} symbols sent through {dev.info.driver}, from {start} ns")
        if precision := dev.info.limits.get("send_precision_ns"):
            print(f"{stats.late} left more than {precision / 1000:g} us late")
    return start


def check(capture, start, slots):
    expected = [start + number * SLOT_NS // SYMBOLS for number in range(slots * SYMBOLS)]
    with gpunetio.open("eth", source=capture) as dev:
        times = dev.alloc(len(expected), "uint64")
        gpunetio.compile(SOURCE, dev).read_times(1, 32, (dev.receiver(), times, len(expected))).wait()
        assert times.read().tolist() == expected
    print("Each is in the capture at its time")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--to", help="an interface, or a udp:// URL")
    where.add_argument("--sink", metavar="FILE", help="a capture to write")
    parser.add_argument("--mac", default="02:00:00:00:00:02", help="the radio's (%(default)s)")
    parser.add_argument("--vlan", type=int)
    parser.add_argument("--slots", type=int, default=200, help="how many to send (%(default)s)")
    options = parser.parse_args(arguments)
    if options.slots < 1:
        parser.error("--slots must be above 0")

    flow = Flow(source_mac="02:00:00:00:00:01", destination_mac=options.mac, vlan=options.vlan)
    if options.to:
        # The udp driver sends a frame's UDP payload to its URL, whatever addresses the frame has.
        flow = Flow("0.0.0.0:0", "0.0.0.0:0") if options.to.startswith("udp://") else flow
        transmit(flow, options.slots, source=options.to)
        return
    with tempfile.TemporaryDirectory() as folder:
        capture = options.sink or str(Path(folder, "slots.pcap"))
        check(capture, transmit(flow, options.slots, sink=capture), options.slots)


if __name__ == "__main__":
    try:
        main()
    except gpunetio.Error as error:
        sys.exit(str(error))

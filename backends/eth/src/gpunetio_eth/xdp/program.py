"""The XDP program. It stamps a frame and hands it to the receiver that it matches, and leaves any other to Linux."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from gpunetio import Unavailable
from gpunetio.backend import eth
from gpunetio_eth.xdp import parsing
from gpunetio_eth.xdp.assembler import R0, R1, R2, R3, R6, STACK, Assembler, Label
from gpunetio_eth.xdp.parsing import END, OFFSET, START

DROP, PASS, REDIRECT = 1, 2, 4
KTIME_GET_NS, ADJUST_HEAD, REDIRECT_MAP, GET_BUFF_LEN = 5, 44, 51, 188  # Linux's helpers
DATA, DATA_END, RX_QUEUE_INDEX = 0, 4, 16  # in its xdp_md

TIME_BYTES = 8
MOST_INSTRUCTIONS = 32767  # as far as a jump reaches

CONTEXT = R6
SLOT = OFFSET  # once the headers are read, it points at the matching rule's counts
PLACES = {
    "udp_port": parsing.UDP_PORT,
    "vlan": parsing.VLAN,
    "ethertype": parsing.ETHERTYPE,
    "group": parsing.DESTINATION,
    "source": parsing.SOURCE,
    "mac": parsing.MAC,
    "source_mac": parsing.SOURCE_MAC,
}

# The words that the program shares with the host: the clock's offset, and then two counts for each slot.
CLOCK_OFFSET, COUNTS_OFFSET, COUNTS = 0, 64, struct.Struct("QQ")
TOO_LONG, MISSED = 0, 8


@dataclass(frozen=True)
class Rule:
    slot: int
    wanted: eth.Filter
    longest: int  # frame


@dataclass(frozen=True)
class Maps:
    sockets: int  # an XSKMAP, with `queues` entries for each slot
    queues: int
    shared: int
    ports: int  # of fragmented datagrams


def counts_offset(slot: int) -> int:
    return COUNTS_OFFSET + slot * COUNTS.size


def build(rules: Sequence[Rule], maps: Maps, multi_buffer: bool) -> bytes:
    """There is at least one rule, and no two overlap. With `multi_buffer`, a frame may go on beyond END."""
    code, stamp = Assembler(), Label()
    code.do(CONTEXT, "=", R1)
    code.load(START, 4, CONTEXT, DATA)
    code.load(END, 4, CONTEXT, DATA_END)
    parsing.parse(code, maps.ports)
    for rule in rules:
        unmatched = Label()
        _match(code, rule.wanted, unmatched)
        _deliver(code, rule, maps, multi_buffer, stamp)
        code.place(unmatched)
    if all(rule.wanted != eth.Filter() for rule in rules):  # the verifier refuses code that nothing reaches
        code.finish(PASS)

    code.place(stamp)
    _stamp(code, maps)
    if len(code) > MOST_INSTRUCTIONS:
        raise Unavailable("This device's filters have too many values for one XDP program. Use ranges, or fewer.")
    return code.assemble()


def _match(code: Assembler, wanted: eth.Filter, unmatched: Label) -> None:
    for field in PLACES:
        matched, prefixes = Label(), list(wanted.prefixes(field))
        for prefix in prefixes:
            differs = unmatched if prefix is prefixes[-1] else Label()
            for place, value, mask in _words(field, *prefix):
                code.load(R0, 4, STACK, place)
                if mask != 2**32 - 1:
                    code.do(R0, "&=", mask)
                code.jump_if(R0, "!=", value, differs)
            if differs is not unmatched:
                code.jump(matched)
                code.place(differs)
        code.place(matched)


def _words(field: str, key: int, free: int) -> list[tuple[int, int, int]]:
    """The place, value and mask of each word that must match."""
    if field in ("udp_port", "vlan", "ethertype"):
        return [(PLACES[field], key, 2**32 - (1 << free))]
    version = key >> eth.VERSION_SHIFT
    nbytes = {0: 6, 4: 4, 6: 16}[version]
    values, masks = (
        memoryview((number % 256**nbytes).to_bytes(nbytes) + bytes(-nbytes % 4)).cast("I")
        for number in (key, -1 << free)
    )
    words = [(PLACES[field] + 4 * i, values[i], mask) for i, mask in enumerate(masks) if mask]
    return words[::-1] + [(parsing.IP_VERSION, version, 2**32 - 1)] * bool(version)  # the last word differs soonest


def _deliver(code: Assembler, rule: Rule, maps: Maps, multi_buffer: bool, stamp: Label) -> None:
    """What it does not count, the socket does."""
    too_long, other_queue = Label(), Label()
    code.point_into_map(SLOT, maps.shared, counts_offset(rule.slot))
    if multi_buffer:
        code.do(R1, "=", CONTEXT)
        code.call(GET_BUFF_LEN)
        code.jump_if(R0, ">", rule.longest, too_long)
    else:
        code.do(R1, "=", START)
        code.do(R1, "+=", rule.longest)
        code.jump_if(END, ">", R1, too_long)
    code.load(R2, 4, CONTEXT, RX_QUEUE_INDEX)
    code.jump_if(R2, ">", maps.queues - 1, other_queue)
    code.do(R2, "+=", rule.slot * maps.queues)
    code.refer_to_map(R1, maps.sockets)
    code.do(R3, "=", PASS)
    code.call(REDIRECT_MAP)
    code.jump_if(R0, "==", REDIRECT, stamp)
    code.place(other_queue)
    _count(code, MISSED, PASS)
    code.place(too_long)
    _count(code, TOO_LONG, DROP)


def _stamp(code: Assembler, maps: Maps) -> None:
    """Puts the time in front of the frame, as a header. XDP's metadata would do, but not every driver has it, and
    not every Linux lets a program use it."""
    no_room = Label()
    code.do(R1, "=", CONTEXT)
    code.do(R2, "=", -TIME_BYTES)
    code.call(ADJUST_HEAD)
    code.jump_if(R0, "!=", 0, no_room)
    code.call(KTIME_GET_NS)
    code.point_into_map(R1, maps.shared, CLOCK_OFFSET)
    code.load(R1, 8, R1)
    code.do(R0, "+=", R1)
    code.load(START, 4, CONTEXT, DATA)
    code.load(END, 4, CONTEXT, DATA_END)
    code.do(R1, "=", START)
    code.do(R1, "+=", TIME_BYTES)
    code.jump_if(R1, ">", END, no_room)
    code.store(8, START, 0, R0)
    code.finish(REDIRECT)
    code.place(no_room)
    _count(code, MISSED, DROP)


def _count(code: Assembler, which: int, verdict: int) -> None:
    code.do(R1, "=", 1)
    code.add_atomically(SLOT, which, R1)
    code.finish(verdict)

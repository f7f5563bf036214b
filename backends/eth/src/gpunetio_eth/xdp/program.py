"""The XDP program. It reads a frame's headers as `find_layers` in gpunetio/eth/layers.h does, stamps the frame and
hands it to the receiver that it matches, and leaves any other to Linux."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from gpunetio.backend import eth
from gpunetio_eth.xdp.assembler import R0, R1, R2, R3, R6, R7, R8, R9, STACK, Assembler, Label

DROP, PASS, REDIRECT = 1, 2, 4
KTIME_GET_NS, ADJUST_HEAD, REDIRECT_MAP = 5, 44, 51  # Linux's helpers
DATA, DATA_END, RX_QUEUE_INDEX = 0, 4, 16  # in its xdp_md

VLAN_TYPES = (0x8100, 0x88A8, 0x9100)
HOP_BY_HOP, UDP, ROUTING, FRAGMENT, AUTHENTICATION, OPTIONS = 0, 17, 43, 44, 51, 60
MOST_TAGS, MOST_EXTENSION_HEADERS = 4, 8
TIME_BYTES = 8

# HEADER points at the header being read, which is OFFSET bytes into the frame.
CONTEXT, START, END, OFFSET, HEADER = R6, R7, R8, R9, R2
SLOT = OFFSET  # once the headers are read, it points at the matching rule's counts
# What the headers hold, as 32-bit words on the stack. Each is -1 if the frame has none.
VLAN, ETHERTYPE, UDP_PORT, ADDRESS_BYTES, ADDRESS = -8, -16, -24, -32, -48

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


def counts_offset(slot: int) -> int:
    return COUNTS_OFFSET + slot * COUNTS.size


def build(rules: Sequence[Rule], maps: Maps) -> bytes:
    """There is at least one rule, and no two overlap."""
    code, parsed, stamp = Assembler(), Label(), Label()
    code.do(CONTEXT, "=", R1)
    code.load(START, 4, CONTEXT, DATA)
    code.load(END, 4, CONTEXT, DATA_END)
    for field in (VLAN, ETHERTYPE, UDP_PORT, ADDRESS_BYTES, *range(ADDRESS, ADDRESS + 16, 4)):
        code.store(4, STACK, field, -1)
    _parse(code, parsed)

    code.place(parsed)
    for rule in rules:
        unmatched = Label()
        _match(code, rule.wanted, unmatched)
        _deliver(code, rule, maps, stamp)
        code.place(unmatched)
    if all(rule.wanted != eth.Filter() for rule in rules):  # the verifier refuses code that nothing reaches
        code.finish(PASS)

    code.place(stamp)
    _stamp(code, maps)
    return code.assemble()


def _need(code: Assembler, nbytes: int, otherwise: Label) -> None:
    """Points HEADER at OFFSET, if the frame has that many bytes there."""
    code.do(HEADER, "=", START)
    code.do(HEADER, "+=", OFFSET)
    code.do(R3, "=", HEADER)
    code.do(R3, "+=", nbytes)
    code.jump_if(R3, ">", END, otherwise)


def _parse(code: Assembler, done: Label) -> None:
    ipv6, transport = Label(), Label()
    _pass_tags(code, done)
    code.jump_if(R0, "==", eth.IPV6, ipv6)
    code.jump_if(R0, "!=", eth.IPV4, done)
    _pass_ipv4(code, done)
    code.jump(transport)
    code.place(ipv6)
    _pass_ipv6(code, done)
    _pass_extension_headers(code, done)

    code.place(transport)
    code.jump_if(R0, "!=", UDP, done)
    _need(code, 8, done)
    code.load_be16(R0, HEADER, 2)
    code.store(4, STACK, UDP_PORT, R0)


def _pass_tags(code: Assembler, done: Label) -> None:
    """Like each of the next three, it moves OFFSET past its headers, and leaves in R0 the type of what follows."""
    untagged = Label()
    code.do(OFFSET, "=", 12)
    for passed in range(MOST_TAGS + 1):
        tag = Label() if passed < MOST_TAGS else done
        _need(code, 2, done)
        code.load_be16(R0, HEADER, 0)
        for kind in VLAN_TYPES:
            code.jump_if(R0, "==", kind, tag)
        if tag is done:
            break
        code.jump(untagged)
        code.place(tag)
        if not passed:
            _need(code, 4, done)
            code.load_be16(R0, HEADER, 2)
            code.do(R0, "&=", 0xFFF)
            code.store(4, STACK, VLAN, R0)
        code.do(OFFSET, "+=", 4)
    code.place(untagged)
    code.store(4, STACK, ETHERTYPE, R0)
    code.do(OFFSET, "+=", 2)


def _pass_ipv4(code: Assembler, done: Label) -> None:
    _need(code, 20, done)
    code.load(R1, 1, HEADER)
    code.jump_if(R1, "<", 0x45, done)  # version 4, and five words or more
    code.jump_if(R1, ">", 0x4F, done)
    _keep_address(code, 16, 4)
    code.load_be16(R0, HEADER, 6)
    code.jump_if(R0, "&", 0x1FFF, done)  # a later fragment
    code.load(R0, 1, HEADER, 9)
    code.do(R1, "&=", 0xF)
    code.do(R1, "<<=", 2)
    code.do(OFFSET, "+=", R1)


def _pass_ipv6(code: Assembler, done: Label) -> None:
    _need(code, 40, done)
    code.load(R1, 1, HEADER)
    code.do(R1, ">>=", 4)
    code.jump_if(R1, "!=", 6, done)
    _keep_address(code, 24, 16)
    code.load(R0, 1, HEADER, 6)
    code.do(OFFSET, "+=", 40)


def _pass_extension_headers(code: Assembler, done: Label) -> None:
    """If there are too many, R0 is left with the type of one, which is not UDP."""
    passed_all = Label()
    for _ in range(MOST_EXTENSION_HEADERS):
        extension, fragment, authentication, measured = Label(), Label(), Label(), Label()
        for kind in (HOP_BY_HOP, ROUTING, FRAGMENT, AUTHENTICATION):
            code.jump_if(R0, "==", kind, extension)
        code.jump_if(R0, "!=", OPTIONS, passed_all)
        code.place(extension)
        _need(code, 8, done)
        code.load(R1, 1, HEADER, 1)  # becomes the header's length, less 8
        code.jump_if(R0, "==", FRAGMENT, fragment)
        code.jump_if(R0, "==", AUTHENTICATION, authentication)
        code.do(R1, "<<=", 3)
        code.jump(measured)

        code.place(authentication)
        code.do(R1, "<<=", 2)
        code.jump(measured)

        code.place(fragment)
        code.load_be16(R1, HEADER, 2)
        code.jump_if(R1, "&", 0xFFF8, done)  # a later fragment
        code.do(R1, "=", 0)

        code.place(measured)
        code.load(R0, 1, HEADER)
        code.do(OFFSET, "+=", R1)
        code.do(OFFSET, "+=", 8)
    code.place(passed_all)


def _keep_address(code: Assembler, offset: int, nbytes: int) -> None:
    code.store(4, STACK, ADDRESS_BYTES, nbytes)
    for at in range(0, nbytes, 4):
        code.load(R0, 4, HEADER, offset + at)
        code.store(4, STACK, ADDRESS + at, R0)


def _match(code: Assembler, wanted: eth.Filter, unmatched: Label) -> None:
    words = {UDP_PORT: wanted.udp_port, VLAN: wanted.vlan, ETHERTYPE: wanted.ethertype}
    if wanted.group:
        packed = wanted.group.packed
        words[ADDRESS_BYTES] = len(packed)
        words |= {ADDRESS + 4 * i: word for i, (word,) in enumerate(struct.iter_unpack("I", packed))}
    for field, value in words.items():
        if value is not None:
            code.load(R0, 4, STACK, field)
            code.jump_if(R0, "!=", value, unmatched)


def _deliver(code: Assembler, rule: Rule, maps: Maps, stamp: Label) -> None:
    """What it does not count, the socket does."""
    too_long, other_queue = Label(), Label()
    code.point_into_map(SLOT, maps.shared, counts_offset(rule.slot))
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

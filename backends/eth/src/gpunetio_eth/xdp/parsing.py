"""The part of the XDP program that reads a frame's headers, as `find_layers` in gpunetio/eth/layers.h does."""

from gpunetio.backend import eth
from gpunetio_eth.xdp.assembler import R0, R1, R2, R3, R4, R7, R8, R9, STACK, Assembler, Label

MAP_LOOKUP, MAP_UPDATE = 1, 2  # Linux's helpers
VLAN_TYPES = (0x8100, 0x88A8, 0x9100)
HOP_BY_HOP, UDP, ROUTING, FRAGMENT, AUTHENTICATION, OPTIONS = 0, 17, 43, 44, 51, 60
MOST_TAGS, MOST_EXTENSION_HEADERS = 4, 8

# HEADER points at the header being read, which is OFFSET bytes into the frame.
START, END, OFFSET, HEADER = R7, R8, R9, R2
# What the headers hold, on the stack. Numbers are 32-bit words, and addresses are as on the wire. All of a part's bits
# are set if the frame has none.
ETHERTYPE, UDP_PORT, HAS_MORE_FRAGMENTS, MAC, SOURCE_MAC = -8, -16, -24, -32, -40
VLAN, IP_VERSION, FRAGMENT_ID, SOURCE, DESTINATION = -48, -56, -64, -80, -96
DATAGRAM, DATAGRAM_BYTES = DESTINATION, 56  # those five name a datagram


def parse(code: Assembler, ports: int) -> None:
    """`ports` is a map that keeps a first fragment's port for the later ones."""
    ipv6, transport, later_fragment, done = Label(), Label(), Label(), Label()
    for at in range(DESTINATION, 0, 4):
        code.store(4, STACK, at, -1)
    _keep_macs(code, done)
    _pass_tags(code, done)
    code.jump_if(R0, "==", eth.IPV6, ipv6)
    code.jump_if(R0, "!=", eth.IPV4, done)
    _pass_ipv4(code, later_fragment, done)
    code.jump(transport)
    code.place(ipv6)
    _pass_ipv6(code, done)
    _pass_extension_headers(code, later_fragment, done)

    code.place(transport)
    code.jump_if(R0, "!=", UDP, done)
    _need(code, 8, done)
    code.load_be16(R0, HEADER, 2)
    code.store(4, STACK, UDP_PORT, R0)
    code.load(R0, 4, STACK, HAS_MORE_FRAGMENTS)
    code.jump_if(R0, "!=", 1, done)
    code.do(R3, "=", STACK)
    code.do(R3, "+=", UDP_PORT)
    code.do(R4, "=", 0)
    _call_with_datagram(code, MAP_UPDATE, ports)
    code.jump(done)

    code.place(later_fragment)
    _call_with_datagram(code, MAP_LOOKUP, ports)
    code.jump_if_null(R0, done)
    code.load(R0, 4, R0)
    code.store(4, STACK, UDP_PORT, R0)
    code.place(done)


def _call_with_datagram(code: Assembler, helper: int, ports: int) -> None:
    code.refer_to_map(R1, ports)
    code.do(R2, "=", STACK)
    code.do(R2, "+=", DATAGRAM)
    code.call(helper)


def _keep_macs(code: Assembler, done: Label) -> None:
    code.do(OFFSET, "=", 0)
    _need(code, 14, done)
    for field, offset in (MAC, 0), (SOURCE_MAC, 6):
        for at in range(0, 6, 2):
            code.load(R0, 2, HEADER, offset + at)
            code.store(2, STACK, field + at, R0)


def _need(code: Assembler, nbytes: int, otherwise: Label) -> None:
    """Points HEADER at OFFSET, if the frame has that many bytes there."""
    code.do(HEADER, "=", START)
    code.do(HEADER, "+=", OFFSET)
    code.do(R3, "=", HEADER)
    code.do(R3, "+=", nbytes)
    code.jump_if(R3, ">", END, otherwise)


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


def _pass_ipv4(code: Assembler, later_fragment: Label, done: Label) -> None:
    _need(code, 20, done)
    code.load(R1, 1, HEADER)
    code.jump_if(R1, "<", 0x45, done)  # version 4, and five words or more
    code.jump_if(R1, ">", 0x4F, done)
    _keep_addresses(code, 4, 12, 4)
    code.load(R0, 1, HEADER, 9)
    code.jump_if(R0, "!=", UDP, done)
    code.load(R3, 2, HEADER, 4)
    code.store(4, STACK, FRAGMENT_ID, R3)
    code.load_be16(R3, HEADER, 6)
    code.jump_if(R3, "&", 0x1FFF, later_fragment)
    code.do(R3, ">>=", 13)
    code.do(R3, "&=", 1)
    code.store(4, STACK, HAS_MORE_FRAGMENTS, R3)
    code.do(R1, "&=", 0xF)
    code.do(R1, "<<=", 2)
    code.do(OFFSET, "+=", R1)


def _pass_ipv6(code: Assembler, done: Label) -> None:
    _need(code, 40, done)
    code.load(R1, 1, HEADER)
    code.do(R1, ">>=", 4)
    code.jump_if(R1, "!=", 6, done)
    _keep_addresses(code, 6, 8, 16)
    code.load(R0, 1, HEADER, 6)
    code.do(OFFSET, "+=", 40)


def _pass_extension_headers(code: Assembler, later_fragment: Label, done: Label) -> None:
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
        code.load(R1, 4, HEADER, 4)
        code.store(4, STACK, FRAGMENT_ID, R1)
        code.load_be16(R1, HEADER, 2)
        code.jump_if(R1, "&", 0xFFF8, later_fragment)
        code.do(R1, "&=", 1)
        code.store(4, STACK, HAS_MORE_FRAGMENTS, R1)
        code.do(R1, "=", 0)

        code.place(measured)
        code.load(R0, 1, HEADER)
        code.do(OFFSET, "+=", R1)
        code.do(OFFSET, "+=", 8)
    code.place(passed_all)


def _keep_addresses(code: Assembler, version: int, offset: int, nbytes: int) -> None:
    code.store(4, STACK, IP_VERSION, version)
    for field, start in (SOURCE, offset), (DESTINATION, offset + nbytes):
        for at in range(0, nbytes, 4):
            code.load(R0, 4, HEADER, start + at)
            code.store(4, STACK, field + at, R0)

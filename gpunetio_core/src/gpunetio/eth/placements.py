"""Placements for `Assembler(place=...)`. Each gives the source of a device function."""

import numpy

from gpunetio._errors import UsageError
from gpunetio.eth._limits import check_count

__all__ = ["rtp", "spead", "vita49"]

_LONGEST_HEADER = 65507


class _Spead(str):
    """It keeps the size of a heap, for the assembler to check."""

    __slots__ = ("heap_bytes",)
    heap_bytes: int


def spead(heap_bytes: int, *, item: int = 1, first: int = 0, step: int = 1) -> str:
    """SPEAD heaps of `heap_bytes`, in packets that each carry the assembler's `payload_bytes`.

    A heap is numbered by the immediate `item` of each of its packets, by default the heap counter. The value
    `first + n * step` is heap n, whose packets are numbered from `n * heap_bytes // payload_bytes`."""
    heap_bytes, item = check_count("heap_bytes", heap_bytes, 1, 2**56), check_count("item", item, 1, 2**55)
    first, step = check_count("first", first, 0, 2**56), check_count("step", step, 1, 2**56)
    source = _Spead(_calling(f"place_spead(p.udp_payload(), {{{heap_bytes}, PAYLOAD_BYTES, {item}, {first}, {step}}})"))
    source.heap_bytes = heap_bytes
    return source


def vita49(stream: int | None = None) -> str:
    """VITA 49 signal data, of one stream id or of any. Its count has 4 bits, so it cannot show a gap of 7 or more."""
    return _calling(f"place_vita49(p.udp_payload(), {_or_any('stream', stream, 2**32 - 1)})")


def rtp(payload_type: int | None = None, ssrc: int | None = None, *, skip: int = 0) -> str:
    """RTP, by its sequence number. `skip` is the bytes of a payload's own header."""
    chosen = f"{_or_any('payload_type', payload_type, 127)}, {_or_any('ssrc', ssrc, 2**32 - 1)}"
    return _calling(f"place_rtp(p.udp_payload(), {chosen}, {check_count('skip', skip, 0, _LONGEST_HEADER)})")


def _by_counter(sequence: tuple[int, object], header_bytes: int) -> str:
    try:
        offset, spelling = sequence
        counter = numpy.dtype(spelling)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        counter = numpy.dtype(float)
    if counter.kind not in "iu":
        raise UsageError(f'sequence is an offset and a type of integer, such as (0, ">u8"), not {sequence!r:.60}.')
    offset = check_count("The offset of sequence", offset, 0, _LONGEST_HEADER)
    header_bytes = check_count("header_bytes", header_bytes, 0, _LONGEST_HEADER)
    is_big_endian = str(counter.str.startswith(">")).lower()
    return _calling(f"place_by_counter(p.udp_payload(), {offset}, {counter.itemsize}, {is_big_endian}, {header_bytes})")


def _or_any(name: str, value: int | None, most: int) -> str:
    return "eth::kAny" if value is None else str(check_count(name, value, 0, most))


def _calling(call: str) -> str:
    return f"__device__ eth::Place place(eth::Packet p) {{ return eth::{call}; }}"

"""Puts a stream's numbered packets into blocks."""

import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, cast

from gpunetio._core.device import Device
from gpunetio._core.kernels.compile import compile
from gpunetio._core.outcomes import Closing
from gpunetio._errors import UsageError
from gpunetio._native import ffi, lib
from gpunetio.eth import placements
from gpunetio.eth._filling import Filling, Shape
from gpunetio.eth._limits import MOST_PACKETS, check_count, check_linger
from gpunetio.eth._receiver import Receiver

PRELUDE = "#include <gpunetio/eth.cuh>\nusing namespace gpunetio;\n#line 1\n"
EPILOGUE = "\n#include <gpunetio/stream/assemble.cuh>\n"
LONGEST_PAYLOAD = 262144
REORDERING = 32  # packets, which the default window allows at least
SPARE_BLOCKS, SPARE_BYTES = 6, 32 << 20  # beyond the window, by default: whichever is more
MOST_BYTES = 1 << 36  # of all blocks
SUSPICIOUS = 64  # malformed packets, with none placed


class Block(NamedTuple):
    """Its arrays are `dev.xp`'s. They are yours until you ask for the next block."""

    index: int  # type: ignore[assignment]  #: it holds the numbers from `index * packets` on
    data: Any  #: uint8 [packets, payload_bytes]; the rows of missing packets are zeros
    present: Any  #: bool [packets]
    missing: int  #: how many are not present
    restarts: int  #: of the counter, before this block


@dataclass(frozen=True, kw_only=True)
class AssemblerStats:
    """Each packet that it has taken is in exactly one of the first seven."""

    placed: int  #: in a block
    late: int  #: came after its block was closed
    repeated: int  #: had the number of an earlier one
    dropped: int  #: in a block that was given up, since the consumer held all the memory
    stray: int  #: far outside the window, and in no run
    malformed: int  #: too short for its counter, or of the wrong size
    ignored: int  #: no part of the stream, by its placement
    lost: int  #: numbers of closed blocks that did not come in time
    restarts: int  #: runs that began behind the window, or far ahead of it


class Assembler(Closing, Iterator[Block]):
    """Iterates over blocks of `packets` payloads, each in the row of its number. It reads `rx` from now on, also while
    you work on a block, and nothing else may.

    `sequence` is the offset and NumPy type of a counter in the UDP payload, whose first `header_bytes` are left out.
    In their place, `place` is one of `gpunetio.eth.placements`, or the source of a `__device__ eth::Place
    place(eth::Packet)`. A partial block comes out once `window` later blocks have begun, or after `linger` seconds of
    silence. There is memory for `blocks` of them."""

    def __init__(
        self,
        rx: Receiver,
        packets: int = 1024,
        payload_bytes: int = 8192,
        header_bytes: int = 16,
        sequence: tuple[int, Any] = (0, ">u8"),
        linger: float | None = None,
        *,
        place: str | None = None,
        window: int | None = None,
        blocks: int | None = None,
    ) -> None:
        if not isinstance(rx, Receiver):
            raise TypeError(f"An Assembler reads a receiver from dev.receiver(), not {rx!r:.60}.")
        self._shape = shape = _shape(packets, payload_bytes, window, blocks, linger)
        source = placements._by_counter(sequence, header_bytes) if place is None else _checked(place, shape)
        if (needed := shape.payload_bytes + header_bytes * (place is None)) > rx.mtu + 8:
            raise UsageError(f"No packet of {rx._name} can hold {needed:,} bytes: its mtu is {rx.mtu:,}. Raise mtu=.")
        rx._check_open()
        defines = {"PACKETS": shape.packets, "PAYLOAD_BYTES": shape.payload_bytes, "WINDOW": shape.window}
        module = compile(PRELUDE + source + EPILOGUE, cast("Device", rx.device), defines=defines)
        self._filling = Filling(rx, module, shape)
        self._held: int | None = None
        self._has_looked = False
        self._stop = weakref.finalize(self, self._filling.close)

    def __next__(self) -> Block:
        filling = self._filling
        if not self._stop.alive:
            raise StopIteration
        if self._held is not None:
            held, self._held = self._held, None
            filling.free(held)
        while not filling.ready:
            if not self._has_looked:
                self._warn_if_nothing_fits()
            if filling.has_ended and not filling.ready:
                self._end()
            filling.wait()
        index, restarts, self._held, present = filling.ready.popleft()
        return Block(index, *filling.arrays[self._held], self._shape.packets - present, restarts)

    def stats(self) -> AssemblerStats:
        """So far. `rx.stats()` counts the packets that never reached it."""
        counts = self._counts()
        return AssemblerStats(**{field.name: getattr(counts, field.name) for field in fields(AssemblerStats)})

    def close(self) -> None:
        """Ends its loop, drops the blocks that you have not taken, and leaves the receiver to others."""
        self._stop()
        self._filling.join()

    def _counts(self) -> Any:
        return ffi.from_buffer("gpunetio_stream_counts*", self._filling.counts)

    def _end(self) -> None:
        filling = self._filling
        self.close()
        if filling.error:
            raise filling.error
        filling.intake.raise_if_it_ended_badly()
        raise StopIteration

    def _warn_if_nothing_fits(self) -> None:
        counts = self._counts()
        if counts.placed > counts.malformed + SUSPICIOUS:
            self._has_looked = True
        elif not counts.placed and counts.malformed >= (1 if self._filling.has_ended else SUSPICIOUS):
            self._has_looked = True
            cause = (
                f"a payload has {counts.wrong_bytes - 1:,} bytes" if counts.wrong_bytes else "no counter can be read"
            )
            warnings.warn(
                f"None of {counts.malformed:,} packets fits this assembler: {cause}, and payload_bytes is "
                f"{self._shape.payload_bytes:,}. Check that, and header_bytes, sequence or place.",
                RuntimeWarning,
                stacklevel=3,
            )


def _shape(packets: int, payload_bytes: int, window: int | None, blocks: int | None, linger: float | None) -> Shape:
    packets = check_count("packets", packets, 1, MOST_PACKETS)
    payload_bytes = check_count("payload_bytes", payload_bytes, 1, LONGEST_PAYLOAD)
    widest, most = lib.GPUNETIO_STREAM_WIDEST_WINDOW, lib.GPUNETIO_STREAM_MOST_BLOCKS
    if window is None:
        window = min(1 - (-REORDERING // packets), widest)
        window = window if blocks is None else min(window, check_count("blocks", blocks, 3, most) - 1)
    window = check_count("window", window, 2, widest)
    if blocks is None:
        blocks = min(window + max(SPARE_BLOCKS, SPARE_BYTES // (packets * payload_bytes)), most)
    blocks = check_count("blocks", blocks, window + 1, most)
    if blocks * packets * payload_bytes > MOST_BYTES:
        raise UsageError(f"{blocks} blocks of {packets:,} x {payload_bytes:,} bytes are over 64 GiB. Use smaller ones.")
    return Shape(packets, payload_bytes, window, blocks, check_linger(linger))


def _checked(place: object, shape: Shape) -> str:
    if not isinstance(place, str):
        raise TypeError(f"place= takes source, as from gpunetio.eth.placements.rtp(), not {place!r:.60}.")
    if isinstance(place, placements._Spead) and place.heap_bytes % shape.payload_bytes:
        raise UsageError(
            f"A heap of {place.heap_bytes:,} bytes is no whole number of payloads of {shape.payload_bytes:,}. "
            "Give payload_bytes as each packet carries it."
        )
    return place.removeprefix("\ufeff")

"""The plainest pcap files, written and read without the library that the driver under test uses."""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

EPOCH_NS = 1_700_000_000_123_456_789
_TICK_NS = {0xA1B23C4D: 1, 0xA1B2C3D4: 1000}
_FILE, _RECORD = struct.Struct("=IHHiIII"), struct.Struct("=IIII")


def time_of(number: int) -> int:
    return EPOCH_NS + number * 100_000_007


def write(path: Path, frames: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.write(_FILE.pack(0xA1B23C4D, 2, 4, 0, 0, 1 << 18, 1))
        for number, frame in enumerate(frames):
            file.write(_RECORD.pack(*divmod(time_of(number), 10**9), len(frame), len(frame)) + frame)


def read(path: Path) -> Iterator[tuple[bytes, int]]:
    """Each frame, and its time. A file that was never made has none."""
    if not path.exists():
        return
    data, at = path.read_bytes(), _FILE.size
    tick = _TICK_NS[_FILE.unpack_from(data)[0]]
    while at < len(data):
        seconds, ticks, nbytes, _ = _RECORD.unpack_from(data, at)
        at += _RECORD.size + nbytes
        yield data[at - nbytes : at], seconds * 10**9 + ticks * tick

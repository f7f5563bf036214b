"""One process's part of a trace: a NumPy archive of its events, and their description as JSON."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, ValidationError

from gpunetio._diagnostics.files import replacing
from gpunetio._errors import UsageError

VERSION = 1
SUFFIX = ".npz"
# A gpunetio_event.
EVENT = numpy.dtype(
    [
        *((name, "<u8") for name in ("start_ns", "extent", "subject", "value")),
        *((name, "<u4") for name in ("call_and_stamp", "line", "block")),
        *((name, "<u2") for name in ("thread", "count")),
    ]
)


class Model(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Source(Model):
    """A queue or a team. Its events follow those of the source before it."""

    name: str
    peer: int = 0  # a queue's
    events: int
    dropped: int


class Device(Model):
    id: int
    name: str
    rank: int | None
    driver: str
    hardware: str
    clock: str
    readings: list[tuple[int, int]]  # of that clock and of the wall clock
    began_ns: int  # by the wall clock, as all times here
    signals: dict[int, int]  # the values at first, by subject, of those that were waited for
    launches: list[tuple[str, int, int]]  # the kernel, its start and its outcome
    dropped_launches: int
    sources: list[Source]


class Envelope(Model):
    gpunetio: Literal["trace part"]
    version: int


class Description(Envelope):
    began_ns: int
    ended_ns: int
    devices: list[Device]


@dataclass(frozen=True)
class Part:
    description: Description
    events: NDArray[Any]

    @property
    def own_devices(self) -> set[int]:
        return {device.id for device in self.description.devices}

    @property
    def peers(self) -> set[int]:
        """Devices of other processes."""
        return {one.peer for device in self.description.devices for one in device.sources} - self.own_devices - {0}

    def write(self, path: Path) -> None:
        text = numpy.frombuffer(self.description.model_dump_json().encode(), numpy.uint8)
        with replacing(path) as file:
            numpy.savez(file, description=text, events=self.events)


def read(path: Path) -> Part:
    try:
        with numpy.load(path, allow_pickle=False) as archive:
            text, events = archive["description"].tobytes(), archive["events"]
        if (version := Envelope.model_validate_json(text).version) > VERSION:
            raise UsageError(f"{path} has format version {version}, and this gpunetio reads {VERSION}. Upgrade it.")
        description = Description.model_validate_json(text)
        counts = [source.events for device in description.devices for source in device.sources]
        if events.dtype == EVENT and events.shape == (sum(counts),) and min(counts, default=0) >= 0:
            return Part(description, events)
    except UsageError:
        raise
    except (OSError, EOFError, KeyError, TypeError, ValueError, ValidationError, zipfile.BadZipFile):
        pass
    raise UsageError(f"{path} is cut off, or is no part of a trace.")

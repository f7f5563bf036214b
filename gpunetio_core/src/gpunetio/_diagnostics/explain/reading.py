"""Finds the dumps of the latest run in a folder, and says why any other file was left out."""

import collections
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from gpunetio._diagnostics.dumps import format
from gpunetio._diagnostics.dumps.format import Dump
from gpunetio._errors import UsageError

MOST_BYTES = 64 << 20
MOST_FILES = 1 << 16
OPENING = b'{"gpunetio":"dump"'


def read_folder(folder: Path) -> tuple[list[Dump], dict[str, str]]:
    """Also gives a reason for each file that is not used, by its name."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is no folder. Name the one that dump_dir was set to.")
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    if len(paths) > MOST_FILES:
        raise UsageError(f"{folder} has {len(paths)} files, over the limit of {MOST_FILES}. Give each run a folder.")
    dumps: dict[str, Dump] = {}
    unused = {}
    for path in paths:
        if isinstance(found := _read(path), str):
            unused[path.name] = found
        else:
            dumps[path.name] = found
    latest: dict[str, str] = {}
    for name in sorted(dumps, key=lambda name: -dumps[name].time):
        if (kept := latest.setdefault(dumps[name].device, name)) != name:
            unused[name] = f"it is an earlier copy of {kept}"
    run = _latest_run({name: dumps[name] for name in latest.values()})
    unused |= {name: "it is from another run" for name in latest.values() if name not in run}
    return [dumps[name] for name in sorted(run)], dict(sorted(unused.items()))


def _read(path: Path) -> Dump | str:
    try:
        if not path.is_file():
            return "it is no plain file"
        if path.stat().st_size > MOST_BYTES:
            return f"it is over the limit of {MOST_BYTES >> 20} MiB"
        text = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        return f"it cannot be read: {error.strerror}"
    try:
        dump = Dump.model_validate_json(text)
        version = dump.version
    except ValidationError as invalid:
        try:
            version = format.Envelope.model_validate_json(text).version
        except ValidationError:
            is_ours = b"".join(text[:64].split()).startswith(OPENING[: len(text)])
            return "it is cut off or damaged" if is_ours else "it is no gpunetio dump"
        if version <= format.VERSION:
            first = invalid.errors()[0]
            return f"it is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}"
    if version > format.VERSION:
        return f"it has format version {version}, and this gpunetio reads up to {format.VERSION}: upgrade it"
    return dump


def _ties(dump: Dump) -> Iterator[str]:
    """What it shares with the other dumps of its run."""
    calls = [*dump.waits, *(failed.call for failed in dump.failures if failed.call)]
    yield from (dump.owner, dump.device, *(team.id for team in dump.teams))
    yield from filter(None, (*(queue.peer for queue in dump.queues), *(call.peer or call.team for call in calls)))


def _latest_run(dumps: dict[str, Dump]) -> set[str]:
    """`dumps` has the latest first. A device that stands alone and is well counts only if there is nothing else."""
    sharing = collections.defaultdict(list)
    for name, dump in dumps.items():
        for tie in _ties(dump):
            sharing[tie].append(name)
    telling = (name for name, dump in dumps.items() if dump.teams or dump.waits or dump.failures)
    reached = [*telling, *dumps][:1]
    run = set(reached)
    while reached:
        for tie in _ties(dumps[reached.pop()]):
            reached += (new := set(sharing.pop(tie, ())) - run)
            run |= new
    return run

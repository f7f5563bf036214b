"""The process that is the far end of the other host's tests: agent_process.py starts it."""

import contextlib
import itertools
import re
import sys
import traceback
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import numpy
from numpy.typing import NDArray

import gpunetio
from gpunetio.rdma import Device, Queue, Remote
from gpunetio_conformance.facts import Facts
from gpunetio_conformance.hosts import operations as ops
from gpunetio_conformance.hosts.operations import Reply
from gpunetio_conformance.launcher import Launcher, Script, close_after_test
from gpunetio_conformance.processes import die_with_parent, parent
from gpunetio_conformance.ranks.host import Host
from gpunetio_conformance.ranks.orders import Refused
from gpunetio_conformance.steps import DEFAULT, Call, Step

Kind = TypeVar("Kind")
FIELDS = [field.name for field in fields(Step)]


class Unable(Exception):
    """This host cannot do it, through no fault of the backend."""


class Array:
    def __init__(self, contents: Any) -> None:
        self.contents, self.nbytes = contents, contents.nbytes


class Agent:
    def __init__(self, backend: str | None) -> None:
        self._backend = backend
        self._numbers = itertools.count(1)
        self._made: dict[int, Any] = {}
        self._launchers: dict[Device, Launcher] = {}
        self._reading: NDArray[numpy.uint8] = numpy.zeros(0, numpy.uint8)
        self._written: list[bytes] = []
        self._ranks: Host | None = None

    def answer(self, packet: bytes) -> bytes:
        text, data = ops.unpack(packet)
        try:
            request = ops.Request.model_validate_json(text).request
            if isinstance(request, ops.OnRanks):
                return ops.pack(*self._on_ranks(request, data))
            result = self._perform(request, data)
            return ops.pack(Reply(), result) if isinstance(result, bytes) else ops.pack(result or Reply())
        except gpunetio.QueueError as error:
            queue = next((handle for handle, one in self._made.items() if one is error.queue), None)
            kind, message = type(error).__name__, str(error)[: ops.MAX_TEXT]
            return ops.pack(Reply(error=ops.Raised(kind=kind, message=message, status=error.status, queue=queue)))
        except gpunetio.Error as error:
            return ops.refusal(type(error).__name__, str(error))
        except Unable as error:
            return ops.refusal("unable", str(error))
        except Refused as error:
            return ops.refusal("broken", f"It refused {error}.")
        except Exception:  # whatever a backend raises fails one test
            return ops.refusal("broken", traceback.format_exc())

    def _perform(self, request: ops.Operation, data: bytes) -> Reply | bytes | None:
        match request:
            case ops.Describe():
                with gpunetio.open("rdma", backend=self._backend) as dev:
                    return Facts.of(dev.info).model_dump_json().encode()
            case ops.On():
                return self._on(request, data)
            case ops.Read():
                return self._read(request)
            case ops.Write():
                self._write(request, data)
            case ops.WaitSignal():
                signals = self._get(request.handle, gpunetio.Signals)
                return Reply(number=signals.wait(request.index, request.at_least, timeout=request.timeout))
            case ops.Wait():
                self._get(request.handle, Script).wait(request.timeout)
            case ops.Forget():
                for handle in request.handles:
                    self._made.pop(handle, None)
            case ops.Clear():
                self._clear()
            case _ if isinstance(request, ops.Making):
                return self._make(request, data)
        return None

    def _on_ranks(self, request: ops.OnRanks, data: bytes) -> tuple[Reply, bytes]:
        match request, self._ranks:
            case ops.NewRanks(plan=plan), None:
                self._ranks = Host(plan, self._backend)
            case ops.Start(rank=rank, order=order), Host() as ranks:
                ranks.start(rank, order, data)
            case ops.Collect(rank=rank, seconds=seconds), Host() as ranks:
                if answered := ranks.collect(rank, seconds):
                    return Reply(answer=answered[0]), answered[1]
            case ops.Strike(rank=rank, blow=blow), Host() as ranks:
                ranks.strike(rank, blow)
            case ops.UseStore(access=access), Host() as ranks:
                return Reply(), ranks.folder.access(access).model_dump_json().encode()
            case _:
                raise Refused("a second team, or an order for none")
        return Reply(), b""

    def _make(self, request: ops.Making, data: bytes) -> Reply:
        if isinstance(request, ops.Open):
            return self._open(request)
        if isinstance(request, ops.NewArray):
            self._make_room(request.nbytes)
            return self._keep(Array(numpy.zeros(request.nbytes, numpy.uint8)))
        dev = self._get(request.device, Device)
        match request:
            case ops.NewQueue():
                queue = dev.queue(request.depth, first_index=request.first_index)
                return self._keep(queue, number=queue.depth)
            case ops.Alloc():
                self._make_room(request.nbytes)
                buffer = dev.alloc(request.nbytes, memory=request.memory, access=request.access)
                return self._keep(buffer, text=buffer.memory)
            case ops.NewSignals():
                return self._keep(dev.signals(request.count, memory=request.memory))
            case ops.Register():
                buffer = dev.register(self._get(request.array, Array).contents, access=request.access)
                return self._keep(buffer, text=buffer.memory)
            case ops.Launch():
                return self._launch(dev, request, data)

    def _open(self, request: ops.Open) -> Reply:
        if len(self._launchers) == ops.MAX_DEVICES:
            raise Refused(f"more than {ops.MAX_DEVICES} devices")
        with contextlib.ExitStack() as undo:
            dev = undo.enter_context(
                gpunetio.open("rdma", backend=self._backend, timeout=request.timeout, seed=request.seed)
            )
            self._launchers[dev] = Launcher(dev)
            undo.pop_all()
        info = dev.info
        traits = ops.Traits(
            backend=info.backend,
            driver=info.driver,
            executor=info.executor,
            capabilities=sorted(info.capabilities),
            limits=dict(info.limits),
        )
        return self._keep(dev, traits=traits)

    def _on(self, request: ops.On, data: bytes) -> Reply | bytes | None:
        handle = request.handle
        match request.op:
            case "attach":
                return self._keep(self._get(handle, Device).attach(data))
            case "abort":
                self._get(handle, Device).abort()
            case "address":
                return self._get(handle, Queue).address
            case "connect":
                self._get(handle, Queue).connect(data)
            case "reset":
                self._get(handle, Queue).reset()
            case "check":
                if error := self._get(handle, Queue).error:
                    raise error
            case "descriptor":
                return bytes(self._any(handle, gpunetio.Buffer, gpunetio.Signals).descriptor)
            case "view":
                return self._keep(Array(self._get(handle, gpunetio.Buffer).array))
            case "done":
                return Reply(number=int(self._get(handle, Script).done()))
            case "marked":
                return Reply(number=int(self._get(handle, Script).marked()))
            case "release":
                self._get(handle, Script).release()
            case "close":
                self._any(handle, Device, Queue, gpunetio.Buffer, gpunetio.Signals, Remote).close()
        return None

    def _read(self, request: ops.Read) -> bytes:
        if not request.offset:  # the later chunks are of the same moment
            source = self._any(request.handle, Array, Script, gpunetio.Buffer, gpunetio.Signals)
            if isinstance(source, Array):
                whole = source.contents if isinstance(source.contents, numpy.ndarray) else source.contents.get()
            else:
                whole = source.answers() if isinstance(source, Script) else source.read()
            self._reading = whole.reshape(-1).view(numpy.uint8)
        chunk = self._reading[request.offset : request.offset + ops.CHUNK]
        return chunk.tobytes() if chunk.any() else b""

    def _write(self, request: ops.Write, data: bytes) -> None:
        target, end = self._any(request.handle, Array, gpunetio.Buffer), request.offset + len(data)
        if end > target.nbytes:
            raise Refused("a write past the end of a buffer")
        if isinstance(target, Array):
            target.contents[request.offset : end] = numpy.frombuffer(data, numpy.uint8)
            return
        if not request.offset:
            self._written = []
        if request.offset != sum(map(len, self._written)):
            raise Refused("a chunk out of order")
        self._written.append(data)
        if end == target.nbytes:
            whole, self._written = b"".join(self._written), []
            target.write(whole)

    def _launch(self, dev: Device, request: ops.Launch, data: bytes) -> Reply:
        memory, width = self._get(request.memory, gpunetio.Buffer), request.blocks * request.threads
        if not data or len(data) % (8 * len(FIELDS) * width):
            raise Refused("a script with a part of a row")
        table = numpy.frombuffer(data, "<u8").reshape(-1, width, len(FIELDS))
        check_script(table, memory.nbytes)
        self._make_room(2 * table.nbytes)
        queues = [None if handle is None else self._get(handle, Queue) for handle in request.queues]
        signals = self._get(request.signals, gpunetio.Signals)
        handles = memory, self._get(request.peer_memory, Remote), signals, self._get(request.peer_signals, Remote)
        return self._keep(self._launchers[dev].start(queues, handles, request.blocks, request.threads, None, table))

    def _make_room(self, nbytes: int) -> None:
        held = sum(one.nbytes for one in self._made.values() if isinstance(one, Array | gpunetio.Buffer | Script))
        if held + nbytes > ops.MAX_MEMORY:
            raise Refused(f"more than {ops.MAX_MEMORY >> 30} GiB of memory")
        if nbytes > ops.MAX_PACKET:
            available = re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text())
            if available and int(available[1]) * 1024 < nbytes + (1 << 30):
                raise Unable(f"needs {(nbytes >> 30) + 2} GiB of free memory")

    def _clear(self) -> None:
        with contextlib.ExitStack() as closing:
            for dev in self._launchers:
                closing.callback(close_after_test, dev)
            if self._ranks:
                closing.callback(self._ranks.close)
            self._made, self._launchers, self._written, self._ranks = {}, {}, [], None
            self._reading = numpy.zeros(0, numpy.uint8)

    def _keep(self, made: object, **more: Any) -> Reply:
        if len(self._made) == ops.MAX_HANDLES:
            raise Refused(f"more than {ops.MAX_HANDLES} objects")
        self._made[handle := next(self._numbers)] = made
        return Reply(handle=handle, **more)

    def _get(self, handle: int, kind: type[Kind]) -> Kind:
        found: Kind = self._any(handle, kind)
        return found

    def _any(self, handle: int, *kinds: type) -> Any:
        if not isinstance(found := self._made.get(handle), kinds):
            raise Refused(f"the handle {handle}, which is no {' or '.join(kind.__name__ for kind in kinds)}")
        return found


def check_script(table: NDArray[numpy.uint64], nbytes: int) -> None:
    """Queue calls check their own arguments. These are the fields that the kernel uses unchecked."""
    calls, local, of = (table[..., FIELDS.index(name)] for name in ("call", "local", "of"))
    if (calls > max(Call)).any():
        raise Refused("a script with an unknown call")
    if ((of != DEFAULT) & (of >= len(table))).any():
        raise Refused("a script that names a row that it lacks")
    offsets = local[(calls == Call.load) | (calls == Call.store)]
    if (offsets % 8).any() or (offsets // 8 >= nbytes // 8).any():
        raise Refused("a script that loads or stores outside the words of its buffer")


def main(backend: str | None = None) -> None:
    die_with_parent()
    agent = Agent(backend)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            parent().send_bytes(agent.answer(parent().recv_bytes(ops.MAX_PACKET)))


if __name__ == "__main__":
    main(*sys.argv[1:])

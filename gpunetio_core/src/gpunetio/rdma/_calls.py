"""An rdma queue's calls from Python: checks, then a launch of one of calls.cu's kernels."""

from abc import abstractmethod
from typing import cast

from gpunetio._core import queue
from gpunetio._core.buffer import Buffer
from gpunetio._core.checks import whole_number
from gpunetio._core.kernels.calls import BYTES_FOR_A_BLOCK, CallingDevice, check_apart, check_range, check_word
from gpunetio._core.kernels.launch import Launch
from gpunetio._core.kernels.results import ResultSlot
from gpunetio._core.queue import HOST_FAILURE, KERNEL_FAILURE
from gpunetio._errors import Unavailable, UsageError
from gpunetio.rdma._remote import WORD, Remote, RemoteSignals


class Receive(Launch):
    """From `queue.recv`."""

    __slots__ = ("_result",)
    _result: ResultSlot

    @property
    def nbytes(self) -> int | None:
        """The message's length, once it has come. In a graph, that of the last replay which has ended."""
        return result - 1 if (result := self._result.first()) else None

    def wait(self, timeout: float | None = None) -> int:  # type: ignore[override]
        """As a launch's, and returns the message's length."""
        super().wait(timeout)
        return self._result.first() - 1


class Calls(queue.Queue):
    """The part of `rdma.Queue` that launches kernels. Each call takes its place in `stream`, as any launch does, and
    ends when its ticket is complete. Sizes and offsets count bytes; `nbytes` defaults to the rest of the local buffer.
    """

    device: CallingDevice
    _peer = 0  # the connected peer's device
    _link = ""  # names this device, the backend and the peer; a remote that has passed the checks keeps it
    _threads: int  # of a block that makes one post

    @property
    @abstractmethod
    def connected(self) -> bool:
        """Whether `connect` has been called, since it was made or reset."""

    def put(
        self,
        dst: Remote,
        src: Buffer,
        nbytes: int | None = None,
        *,
        dst_offset: int = 0,
        src_offset: int = 0,
        stream: object = None,
    ) -> Launch:
        """Writes to a peer's buffer. Ranges that overlap in this process are refused."""
        nbytes = self._check_put(dst, dst_offset, src, src_offset, nbytes)
        blocks, threads, part = self.device._divide(nbytes, self._driver.kernels_copy)
        arguments = (self, dst, dst_offset, src, src_offset, nbytes, part)
        return self.device._call("put")(blocks, threads, arguments, stream)

    def put_signal(
        self,
        dst: Remote,
        src: Buffer,
        signals: Remote,
        nbytes: int | None = None,
        *,
        index: int = 0,
        add: int = 1,
        dst_offset: int = 0,
        src_offset: int = 0,
        stream: object = None,
    ) -> Launch:
        """Puts, then adds to the peer's counter `index`."""
        # A loop repeats its call, so a source keeps the last that passed the checks. It must not keep the remotes.
        try:
            kind = type(nbytes)  # 8.0 equals 8, and the launcher checks only the other numbers again
            call = self._link, dst._identity, signals._identity, nbytes, kind, index, add, dst_offset, src_offset
            checked, count = src._last_put
        except AttributeError:
            call, checked = None, ()
        if call != checked or self._words[HOST_FAILURE] or self._words[KERNEL_FAILURE]:
            count = self._check_put(dst, dst_offset, src, src_offset, nbytes)
            self._check_signal(signals, index, add)
            src._last_put = call, count
        if count > BYTES_FOR_A_BLOCK and self._driver.kernels_copy:
            # The stream is the barrier between the put's many blocks and the signal.
            self.put(dst, src, count, dst_offset=dst_offset, src_offset=src_offset, stream=stream)
            return self.signal(signals, index=index, add=add, stream=stream)
        arguments = (self, dst, dst_offset, src, src_offset, count, signals, index, add)
        return (self.device._calls or self.device._module())["put_signal"](1, self._threads, arguments, stream)

    def signal(self, signals: Remote, add: int = 1, *, index: int = 0, stream: object = None) -> Launch:
        """Adds to the peer's counter `index`, after every earlier put."""
        self._check_ready()
        self._check_signal(signals, index, add)
        return self.device._call("raise_signal")(1, 1, (self, signals, index, add), stream)

    def get(
        self,
        dst: Buffer,
        src: Remote,
        nbytes: int | None = None,
        *,
        dst_offset: int = 0,
        src_offset: int = 0,
        stream: object = None,
    ) -> Launch:
        """Reads a peer's buffer."""
        self._check_ready("get")
        nbytes = self.device._check_local("dst", dst, dst_offset, nbytes)
        self._check_remote("src", src, Remote)
        check_range("src", src, src_offset, nbytes)
        _check_apart(src, src_offset, dst, dst_offset, nbytes)
        blocks, threads, part = self.device._divide(nbytes, self._driver.kernels_copy)
        arguments = (self, dst, dst_offset, src, src_offset, nbytes, part)
        return self.device._call("get")(blocks, threads, arguments, stream)

    def send(self, src: Buffer, nbytes: int | None = None, *, src_offset: int = 0, stream: object = None) -> Launch:
        """It holds its stream until the peer has posted a receive."""
        self._check_ready("send")
        nbytes = self.device._check_local("src", src, src_offset, nbytes)
        if nbytes > (longest := self._port.driver.limits["max_send_bytes"]):
            raise UsageError(f"A send of {nbytes} bytes is over the limit of {longest}. Split it, or use put.")
        return self.device._call("send_message")(1, 1, (self, src, src_offset, nbytes), stream)

    def recv(self, dst: Buffer, nbytes: int | None = None, *, dst_offset: int = 0, stream: object = None) -> Receive:
        """It holds its stream until a message of at most `nbytes` has come."""
        self._check_ready("send")
        nbytes = self.device._check_local("dst", dst, dst_offset, nbytes)
        result = self.device._results.take()
        kernel = self.device._call_giving("receive_message", Receive)
        receive = cast("Receive", kernel(1, 1, (self, dst, dst_offset, nbytes, result), stream))
        receive._result = result
        return receive

    def _check_ready(self, capability: str | None = None) -> None:
        self._check_working()
        if capability and capability not in self._port.candidate.capabilities:
            raise Unavailable(f"{self._name} does not support that call. {self._remedy_for(capability)}")
        if not self.connected:
            raise UsageError(f"{self._name} is not connected. Call connect() with the peer's address first.")

    def _remedy_for(self, capability: str) -> str:
        return f"Open with require=['{capability}']."

    def _check_put(self, dst: Remote, dst_offset: int, src: Buffer, src_offset: int, nbytes: int | None) -> int:
        # The usual call is decided in one expression, since each function call here shows in a launch's time.
        if (
            type(dst) is Remote
            and dst._link == self._link
            and isinstance(src, Buffer)
            and src.device is self.device
            and type(dst_offset) is type(src_offset) is int
            and type(count := src.nbytes - src_offset if nbytes is None else nbytes) is int
            and 0 <= src_offset <= src_offset + count <= src.nbytes
            and 0 <= dst_offset <= dst.nbytes - count
            and not -count < dst._alias + dst_offset - src._address - src_offset < count
            and not (self._words[HOST_FAILURE] or self._words[KERNEL_FAILURE])
        ):
            return count
        self._check_ready()
        self._check_remote("dst", dst, Remote)
        count = check_range("dst", dst, dst_offset, self.device._check_local("src", src, src_offset, nbytes))
        _check_apart(dst, dst_offset, src, src_offset, count)
        return count

    def _check_signal(self, signals: Remote, index: int, add: int) -> None:
        if type(signals) is not RemoteSignals or signals._link != self._link:
            self._check_remote("signals", signals, RemoteSignals)
        if type(index) is type(add) is int and 0 <= index < signals.nbytes // WORD and 0 <= add < 2**64:
            return
        check_word(add, "add")
        if not 0 <= whole_number(index, "index") < (count := signals.nbytes // WORD):
            raise UsageError(f"There is no signal {index}: these are 0 to {count - 1}.")

    def _check_remote(self, name: str, remote: Remote, kind: type[Remote]) -> None:
        what = "signals" if kind is RemoteSignals else "buffer"
        self.device._check_own(name, remote, kind, "dev.attach")
        if remote._kernel_type != kind._kernel_type:
            raise TypeError(f"{name} must be a peer's {what}, not {remote!r}.")
        remote._resources()  # raises if it is closed
        if remote._peer != self._peer:
            raise UsageError(f"{name} is not on the device that {self._name} is connected to. Use that peer's queue.")
        if self.backend not in remote.backends:
            raise UsageError(f"{name} is out of reach of {self._name}. Use a queue of {' or '.join(remote.backends)}.")
        remote._link = self._link


def _check_apart(remote: Remote, remote_offset: int, local: Buffer, local_offset: int, nbytes: int) -> None:
    """The same bytes at both ends are harmless."""
    there, here = remote._alias + int(remote_offset), local._address + int(local_offset)
    if remote._alias and there != here:
        check_apart(there, here, nbytes)

"""Calls on CUDA tensors. As with NCCL, a synchronous one runs on the caller's stream, an asynchronous one runs beside
it, and waiting for that holds the caller's stream and not its thread."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C._autograd import _profiler_enabled

import gpunetio
from gpunetio.torch._communicator import Communicator, Prepare
from gpunetio.torch._failures import Place, describe
from gpunetio.torch._staging import Staging, Tensor
from gpunetio.torch._steps import OPERATIONS
from gpunetio.torch._work import DONE, Call, Work

HIGH_PRIORITY = -1  # programs take their own streams from PyTorch's other pool
USUAL_TYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.uint8


class CudaWork(Work):
    """Its launch keeps the tensors from the caching allocator, until it has ended or a stream waits for it."""

    def __init__(self, communicator: Communicator, call: Call, results: Sequence[Tensor], source: int | None) -> None:
        super().__init__(results, source)
        self._communicator, self.call = communicator, call

    def is_completed(self) -> bool:
        return not self.call.is_captured and self.call.event.query()

    def finish(self, seconds: float = math.inf) -> None:
        self._communicator.await_call(self.call, seconds)
        self.call.event.synchronize()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """With a timeout it blocks the thread too. Without, it raises only if the call has failed already."""
        call = self.call
        call.event.wait(torch.cuda.current_stream(self._communicator.device))
        call.is_needed = call.was_waited = True
        call.launch.release_arrays()
        if not call.is_captured and (timeout or call.launch.done()):
            self._communicator.await_call(call, timeout.total_seconds() if timeout else math.inf)
        return True

    def _new_future(self) -> Any:
        """It is complete at once, and holds an event that its users' streams wait for."""
        future, call = torch.futures.Future(devices=[self._communicator.device]), self.call
        call.is_needed = call.was_waited = True
        with torch.cuda.stream(None if self.is_completed() else call.stream):
            future.set_result(self._results)
        return future


class CudaCommunicator(Communicator):
    def __init__(self, team: gpunetio.Team, place: Place, *, owns_device: bool = False) -> None:
        super().__init__(team, place, owns_device=owns_device)
        self._gpu = team.device.info.gpu
        self.device = torch.device("cuda", self._gpu)
        self.stream = torch.cuda.Stream(self.device, priority=HIGH_PRIORITY)
        self._raw_stream = torch._C._cuda_getCurrentRawStream  # current_stream() takes microseconds
        # A team makes one collective at a time, so a call on another stream than the last must wait for that one.
        self._last_stream, self._last_handle = self.stream, self.stream.cuda_stream
        self._is_last_known = False  # whether `last` is at the end of that stream's collectives
        self._transfer_streams: list[gpunetio.Stream] = []
        if owns_device:
            self._load_copy_kernels()

    def all_reduce(self, tensors: Any, opts: Any) -> Work | None:
        """For the usual case, in which each function call shows in the time. For any other it starts nothing, and
        gives None."""
        if type(tensors) is not list:
            return None
        try:
            (x,) = tensors
            if opts.asyncOp or self._raw_stream(self._gpu) != self._last_handle or _profiler_enabled():
                return None
            op = OPERATIONS[hash(opts.reduceOp)]
        except (AttributeError, KeyError, TypeError, ValueError):
            return None
        try:
            if not (launch := self.team.try_all_reduce(x, op, self._last_stream)):
                return None
        except Exception as error:
            self._is_last_known = False
            if isinstance(error, gpunetio.Error):
                raise self.refusal(describe("all_reduce", tensors), error) from error
            raise
        self.last, self._is_last_known = launch, True
        launch.release_arrays()
        return DONE

    def collective(self, what: str, prepare: Prepare, results: Sequence[Tensor], is_async: bool) -> Work:
        if is_async:
            return self._start(what, prepare, results, self.stream)[1]
        if self._raw_stream(self._gpu) != self._last_handle:
            self._move_to(torch.cuda.current_stream(self.device))
        staging = Staging(self.device)
        # The caching allocator reuses memory only for later work on this stream.
        self._issue_collective(what, prepare, staging).release_arrays()
        staging.finish()
        return DONE

    def withdraw(self) -> None:
        self._is_last_known = False
        if not self.team.closed:
            self.team.withdraw(self._last_stream)

    def _start(
        self, what: str, prepare: Prepare, results: Sequence[Tensor], stream: Any, source: int | None = None
    ) -> tuple[Call, Work]:
        staging, callers = Staging(self.device), torch.cuda.current_stream(self.device)
        stream.wait_stream(callers)
        try:
            with torch.cuda.stream(stream):
                if stream is self.stream:
                    self._move_to(stream)
                    launch = self._issue_collective(what, prepare, staging)
                else:
                    launch = self._issue(what, prepare, staging, stream, takes_turn=False)
                staging.finish()
                call = Call(what, launch, stream, stream.record_event(), torch.cuda.is_current_stream_capturing())
        except Exception:
            callers.wait_stream(stream)  # a capture can end only once its streams have joined
            raise
        for tensor in staging.touched:
            tensor.record_stream(stream)
        return call, CudaWork(self, call, results, source)

    def _issue_collective(self, what: str, prepare: Prepare, staging: Staging) -> gpunetio.Launch:
        self._is_last_known = False  # a refusal launches a kernel too
        self.last = launch = self._issue(what, prepare, staging, self._last_stream, takes_turn=True)
        self._is_last_known = True
        return launch

    def _move_to(self, stream: Any) -> None:
        """Puts the next collective there. Nothing can order one that is being captured after one that is not."""
        if stream.cuda_stream == self._last_handle:
            return
        is_capturing = _is_capturing(stream)
        if self.last and self._is_last_known and not is_capturing:
            self.last.join(stream)
        elif is_capturing == _is_capturing(self._last_stream):
            stream.wait_stream(self._last_stream)
        self._last_stream, self._last_handle = stream, stream.cuda_stream

    def _follow(self, call: Call, stream: Any) -> None:
        if call.is_captured == torch.cuda.is_current_stream_capturing():
            call.event.wait(stream)

    def _new_stream(self) -> Any:
        """Not from PyTorch's pool, which gives one stream to many."""
        self._transfer_streams.append(self.team.device.stream())
        return torch.cuda.ExternalStream(self._transfer_streams[-1].ptr, self.device)

    def _await_copies(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()  # and graphs' replays
        self.stream.synchronize()

    def _load_copy_kernels(self) -> None:
        """CUDA loads a kernel at its first use, and waits for running ones to do so. Beside a receive, that could
        hold up the send that the peer needs first."""
        for dtype in USUAL_TYPES:
            square = torch.empty((2, 2), dtype=dtype, device=self.device)
            square.t().copy_(square.t().contiguous())


def _is_capturing(stream: Any) -> bool:
    with torch.cuda.stream(stream):
        return bool(torch.cuda.is_current_stream_capturing())

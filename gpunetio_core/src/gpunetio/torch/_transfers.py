"""Sends and receives."""

import collections
import contextlib
import functools
import math
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import gpunetio
from gpunetio.torch._communicator import Communicator
from gpunetio.torch._failures import describe
from gpunetio.torch._observers import profiled
from gpunetio.torch._routes import Route
from gpunetio.torch._staging import Staging, Tensor
from gpunetio.torch._steps import Step
from gpunetio.torch._work import Several, Work, in_background

MOST_IN_A_LAUNCH = 120  # as Team.exchange takes
LONGEST_PAUSE = 0.005  # seconds between looks for a sender


class Transfer(NamedTuple):
    tensor: Tensor
    route: Route


def start(communicator: Communicator, transfers: Sequence[Transfer]) -> Work:
    """All are under way at once, as far as one launch takes them."""
    routes = [transfer.route for transfer in transfers]
    if len(transfers) <= MOST_IN_A_LAUNCH:
        return _launch(communicator, transfers, routes)
    ordered = _in_common_order(transfers, communicator.place.rank)
    firsts = range(0, len(ordered), MOST_IN_A_LAUNCH)
    return Several([_launch(communicator, ordered[first : first + MOST_IN_A_LAUNCH], routes) for first in firsts])


def _in_common_order(transfers: Sequence[Transfer], rank: int) -> list[Transfer]:
    """Every rank sorts alike, so the first transfer that is left anywhere is in a running launch at both its ends."""
    counts: collections.Counter[Route] = collections.Counter()

    def place(transfer: Transfer) -> tuple[int, ...]:
        peer, tag, is_send = route = transfer.route
        counts[route] += 1
        return counts[route], *((rank, peer) if is_send else (peer, rank)), tag

    return sorted(transfers, key=place)


def _launch(communicator: Communicator, transfers: Sequence[Transfer], routes: Sequence[Route]) -> Work:
    def prepare(team: gpunetio.Team, staging: Staging) -> Step:
        items: dict[bool, list[tuple[Tensor, int, int]]] = {True: [], False: []}
        spans: list[range] = []
        for tensor, (peer, tag, is_send) in sorted(transfers, key=lambda transfer: not transfer.route.is_send):
            staged = staging.source(tensor) if is_send else staging.target(tensor)
            span = range(staged.data_ptr(), staged.data_ptr() + staged.nbytes)
            # PyTorch's own pipelines receive twice into one tensor, and send a scalar to a vector of one element.
            if not is_send and any(span.start < other.stop and other.start < span.stop for other in spans):
                staged = staging.copy_out(staged, staging.empty(staged.shape, staged.dtype))
            spans.append(span)
            real = torch.view_as_real(staged) if staged.is_complex() else staged  # as isend() and irecv() do
            items[is_send].append((real.view(-1), peer, tag))
        return functools.partial(team.exchange, items[True], items[False])

    tensors, (peer, _, is_send) = [transfer.tensor for transfer in transfers], transfers[0].route
    is_batch = len(transfers) > 1
    name = "batch_isend_irecv" if is_batch else "send" if is_send else "recv"
    what, source = name if is_batch else describe(name, tensors), None if is_batch or is_send else peer
    return profiled(name, functools.partial(communicator.transfer, what, prepare, tensors, routes, source))


class ReceiveFromAny(Work):
    """A thread waits for a send to show, and then starts an ordinary receive."""

    def __init__(self, communicator: Communicator, tensor: Tensor, tag: int) -> None:
        super().__init__([tensor := Staging(communicator.device).checked(tensor)])
        try:
            communicator.team.probe(tag)  # which checks the tag
        except gpunetio.UsageError as error:
            raise communicator.refusal("recv from any rank", error) from error
        self._communicator, self._tag = communicator, tag
        self._stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        self._receive: Work | Exception | None = None
        self._is_decided = threading.Event()
        in_background(self._find_sender)

    def is_completed(self) -> bool:
        return self._is_decided.is_set() and (not isinstance(self._receive, Work) or self._receive.is_completed())

    def finish(self, seconds: float = math.inf) -> None:
        if not self._is_decided.wait(min(seconds, threading.TIMEOUT_MAX)):
            raise dist.DistBackendError(f"recv from any rank timed out after {seconds:g} s, and is still under way.")
        if isinstance(self._receive, Exception):
            raise self._receive
        assert self._receive
        self._receive.finish(seconds)

    def _find_sender(self) -> None:
        communicator = self._communicator
        try:
            with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                self._receive = self._await_sender()
        except gpunetio.Error as error:
            self._receive = communicator.error("recv from any rank", error)
        except Exception as error:
            self._receive = error
        finally:
            self._is_decided.set()

    def _await_sender(self) -> Work:
        team, began = self._communicator.team, time.monotonic()
        others = set(range(team.size)) - {team.rank}
        while not (receive := self._try_receiving()):
            waited = time.monotonic() - began
            if not others.difference(team.dead):
                raise gpunetio.TeamError("The group has no other rank to send.", ranks=others, is_loss=bool(others))
            if waited > team.deadline:
                words = f"No rank sent with the tag {self._tag} in {team.deadline:g} s. Check the tags."
                raise gpunetio.TeamError(words, "timeout")
            time.sleep(min(waited / 8, LONGEST_PAUSE))
        return receive

    def _try_receiving(self) -> Work | None:
        communicator = self._communicator
        with communicator.routes.lock:
            # First, since a send stops showing only once its receive is under way.
            taken = communicator.routes.pending()
            for peer in communicator.team.probe(self._tag):
                if (route := Route(peer, self._tag, False)) not in taken:
                    self._source = peer
                    return start(communicator, [Transfer(self._results[0], route)])
        return None


def batch_being_issued(frame: Any) -> list[Transfer] | None:
    """Before torch 2.14, batch_isend_irecv() tells no group that is written in Python where its batch ends, and just
    makes one call after another. One launch each could deadlock a ring, so this reads the batch from that function's
    frame. It gives all of it at the first call, and nothing at the rest."""
    if frame is None or frame.f_code is not dist.batch_isend_irecv.__code__:
        return None
    batch = () if frame.f_locals["reqs"] else frame.f_locals["p2p_op_list"]
    return [Transfer(op.tensor, Route(op.group_peer, op.tag, op.op is dist.isend)) for op in batch]

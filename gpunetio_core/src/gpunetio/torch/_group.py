"""A process group: its name, its barrier and its life."""

from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

import gpunetio
from gpunetio.torch import _connecting, _steps
from gpunetio.torch._calls import Calls
from gpunetio.torch._communicator import Communicator
from gpunetio.torch._cpu import CpuCommunicator
from gpunetio.torch._cuda import CudaCommunicator
from gpunetio.torch._failures import Place, starting
from gpunetio.torch._work import DONE, Several, Work

NAME = "gpunetio"


class Group(Calls):
    def __init__(
        self,
        store: Any,
        place: Place,
        timeout: timedelta,
        cpu: CpuCommunicator,
        cuda: CudaCommunicator | None,
        why_no_cuda: str,
    ) -> None:
        super().__init__(place.rank, len(place.global_ranks))
        self.place, self.timeout, self.cpu, self.cuda, self.why_no_cuda = place, timeout, cpu, cuda, why_no_cuda
        self._store, self._name, self._description = store, "", ""

    def __repr__(self) -> str:
        return f"<gpunetio process group {self._description!r}, rank {self.rank()} of {self.size()}>"

    def communicator(self, is_cuda: bool) -> Communicator:
        if not is_cuda:
            return self.cpu
        if not self.cuda:
            raise dist.DistBackendError(f"This group takes no CUDA tensors. {self.why_no_cuda}")
        return self.cuda

    def barrier(self, opts: Any = None, *, timeout: timedelta | None = None) -> Work:
        """A synchronous one waits for this rank's earlier collectives too. If any has failed unseen, it fails on every
        rank, and the ranks are in step again after it."""
        communicator = self._for_barriers()
        if getattr(opts, "asyncOp", True) and not (timeout or isinstance(opts, timedelta)):
            return _Barrier([communicator.collective("barrier", _steps.barrier, [], is_async=True)])
        if error := self.collect():
            communicator.withdraw()
            raise error
        with communicator.deadline(_connecting.seconds(getattr(opts, "timeout", opts) or timeout or timedelta())):
            communicator.collective("barrier", _steps.barrier, [], is_async=True).finish()
        return DONE

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Its error names every rank that was late, on every rank."""
        self.barrier(timeout=self.timeout if timeout is None else max(timeout, timedelta.resolution))

    def collect(self) -> Exception | None:
        """Waits for this rank's collectives, and gives a failure that was never raised."""
        return next(filter(None, [communicator.collect() for communicator in self._communicators()]), None)

    def agree_on_survivors(self, minority: bool) -> list[int]:
        communicator = self._for_barriers()
        try:
            return communicator.team.shrink(minority=minority)
        except gpunetio.Error as error:
            raise communicator.error("shrink()", error) from error

    def set_timeout(self, timeout: timedelta) -> None:
        for communicator in self._communicators():
            communicator.team.deadline = communicator.team.timeout = _connecting.seconds(timeout)
        self.timeout = timeout

    def abort(self) -> None:
        """Ends its calls at once, from any thread. The other ranks lose this one."""
        for communicator in self._communicators():
            communicator.abort()

    def shutdown(self) -> None:
        try:
            errors = [communicator.shut_down() for communicator in self._communicators()]
        finally:
            self.abort()
        if error := next(filter(None, errors), None):
            raise error

    def use_gpu(self, device: Any) -> None:
        """PyTorch tells a group of `device_id=` only once it is made."""
        if not self.cuda:
            return
        if not self.cuda.owns_device:
            if device != self.cuda.device:
                raise ValueError(f"A subgroup uses the world's GPU, {self.cuda.device}, not {device}. Pass that.")
            return
        with starting(self.place):
            if _connecting.ranks_where(self.cpu, device != self.cuda.device):
                self.cuda.abort()
                self.cuda, self.why_no_cuda = _connecting.connect_gpu(self.cpu, self._store, device.index)

    def _communicators(self) -> list[Communicator]:
        return [self.cuda, self.cpu] if self.cuda else [self.cpu]

    def _for_barriers(self) -> Communicator:
        """CPU and CUDA calls take turns of their own. A barrier is checked against those that the program makes."""
        if self.cuda and (self.cuda.has_data_collectives or not self.cpu.has_data_collectives):
            return self.cuda
        return self.cpu

    # PyTorch keeps the rest in a backend written in C++, which this group lacks.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    _get_backend_name = getBackendName
    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device(communicator.device.type) for communicator in reversed(self._communicators())]

    def _get_backend(self, device: Any) -> "_Backend":
        return _Backend(self)


class _Barrier(Several):
    """Waiting for it blocks the thread, on a GPU too."""

    wait = Work.wait


class _Backend:
    """What PyTorch's Python code asks of a group's backend."""

    supports_coalescing = True
    supports_splitting = True  # so that PyTorch calls eager_connect_single_device
    supports_shrinking = True  # so that shrink() can say what to do
    supports_time_estimate = False

    def __init__(self, group: Group) -> None:
        self.eager_connect_single_device, self.abort = group.use_gpu, group.abort

    def name(self) -> str:
        return NAME

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False

    def shrink(self, *arguments: object) -> NoReturn:
        raise NotImplementedError("shrink_group() takes only backends written in C++. Call gpunetio.torch.shrink().")

"""The methods through which PyTorch reaches a group's collectives, sends and receives."""

import collections
import functools
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input, _register_work

from gpunetio.torch import _steps, _transfers
from gpunetio.torch._communicator import Communicator
from gpunetio.torch._cuda import CudaCommunicator
from gpunetio.torch._failures import describe
from gpunetio.torch._observers import profiled
from gpunetio.torch._routes import Route
from gpunetio.torch._staging import Tensor
from gpunetio.torch._steps import Step
from gpunetio.torch._transfers import Transfer
from gpunetio.torch._work import DONE, Several, Work

Tensors = Sequence[Tensor]
SUM = dist.ReduceOp(dist.ReduceOp.SUM)


class Calls(dist.ProcessGroup):
    """As in PyTorch's own groups, `opts` may be left out, or be just an operation or a root; the call is then
    asynchronous. One tensor may stand for a list of one."""

    cuda: CudaCommunicator | None

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._batch: list[Transfer] | None = None  # while coalescing
        self._coalesced: list[Work] = []
        # DDP's join() counts the ranks by a sum of one element, and keeps only the C++ half of its Work until the
        # backward pass. Without the Python half, that would wait for ever.
        self._counts: collections.deque[Work] = collections.deque(maxlen=16)

    @abstractmethod
    def communicator(self, is_cuda: bool) -> Communicator: ...

    def allreduce(self, tensors: Tensors, opts: Any = None, *, op: Any = SUM) -> Work:
        if (cuda := self.cuda) and (work := cuda.all_reduce(tensors, opts)):
            return work
        tensors = _listed(tensors)
        work = self._collective("all_reduce", tensors, tensors, opts, _steps.all_reduce, tensors, _op(opts, op))
        if work is not DONE and tensors[0].shape == (1,) and tensors[0]._base is None:
            self._counts.append(work)
        return work

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any = None, op: Any = SUM, *, root: int = 0) -> Work:
        tensors = _listed(tensors)
        return self._collective(
            "reduce", tensors, tensors, opts, _steps.reduce, tensors, _op(opts, op), _root(opts, root)
        )

    def broadcast(self, tensors: Tensors, opts: Any = None, *, root: int = 0) -> Work:
        tensors = _listed(tensors)
        return self._collective("broadcast", tensors, tensors, opts, _steps.broadcast, tensors, _root(opts, root))

    def allgather(self, output_tensors: Any, input_tensors: Tensors, opts: Any = None) -> Work:
        outputs, tensors = _flattened(output_tensors), _listed(input_tensors)
        return self._collective("all_gather", tensors, outputs, opts, _steps.all_gather, outputs, tensors)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._collective("all_gather", inputs, outputs, opts, _steps.all_gather_flat, outputs, inputs)

    def allgather_coalesced(self, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = None) -> Work:
        outputs = _flattened(output_lists)
        return self._collective(
            "all_gather", input_list, outputs, opts, _steps.all_gather_lists, output_lists, input_list
        )

    def reduce_scatter(self, output_tensors: Tensors, input_tensors: Any, opts: Any = None, *, op: Any = SUM) -> Work:
        outputs, tensors, op = _listed(output_tensors), _flattened(input_tensors), _op(opts, op)
        return self._collective("reduce_scatter", outputs, outputs, opts, _steps.reduce_scatter, outputs, tensors, op)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        op = _op(opts, SUM)
        return self._collective(
            "reduce_scatter", inputs, outputs, opts, _steps.reduce_scatter_flat, outputs, inputs, op
        )

    def gather(self, output_tensors: Any, input_tensors: Tensors, opts: Any = None, *, root: int = 0) -> Work:
        outputs, tensors = _flattened(output_tensors), _listed(input_tensors)
        return self._collective("gather", tensors, outputs, opts, _steps.gather, outputs, tensors, _root(opts, root))

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.gather([output], [input], opts)

    def scatter(self, output_tensors: Tensors, input_tensors: Any, opts: Any = None, *, root: int = 0) -> Work:
        outputs, tensors = _listed(output_tensors), _flattened(input_tensors)
        return self._collective("scatter", outputs, outputs, opts, _steps.scatter, outputs, tensors, _root(opts, root))

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> Work:
        outputs, tensors = output_tensors, input_tensors
        return self._collective("all_to_all", tensors, outputs, opts, _steps.all_to_all, outputs, tensors)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        parts = output, input, output_split_sizes, input_split_sizes
        return self._collective("all_to_all", [input], [output], opts, _steps.all_to_all_flat, *parts)

    # Their names before torch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work | None:
        return self._transfer([Transfer(tensor, Route(dstRank, tag, True)) for tensor in tensors])

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work | None:
        return self._transfer([Transfer(tensor, Route(srcRank, tag, False)) for tensor in tensors])

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        (tensor,) = tensors
        return _transfers.ReceiveFromAny(self.communicator(tensor.is_cuda), tensor, tag)

    def _start_coalescing(self, device: Any) -> None:
        self._batch, self._coalesced = [], []

    def _end_coalescing(self, device: Any) -> Work:
        batch, works = self._batch or [], self._coalesced
        self._batch, self._coalesced = None, []
        return Several([*works, *self.start_transfers(batch)])

    def _transfer(self, transfers: list[Transfer]) -> Work | None:
        if self._batch is not None:
            self._batch += transfers
            return None
        isend = sys._getframe(1).f_back
        batch = _transfers.batch_being_issued(isend and isend.f_back)
        works = self.start_transfers(transfers if batch is None else batch)
        return Several(works) if len(works) > 1 else next(iter(works), None)

    def start_transfers(self, transfers: Sequence[Transfer]) -> list[Work]:
        kinds = {is_cuda: [one for one in transfers if one.tensor.is_cuda == is_cuda] for is_cuda in (True, False)}
        return [_transfers.start(self.communicator(is_cuda), some) for is_cuda, some in kinds.items() if some]

    def _collective(
        self, name: str, tensors: Tensors, results: Tensors, opts: Any, prepare: Callable[..., Step], *arguments: Any
    ) -> Work:
        """The first of `tensors` says which device it runs on, and stands for the call in an error."""
        communicator = self.communicator(bool(tensors) and tensors[0].is_cuda)
        communicator.has_data_collectives, is_async = True, getattr(opts, "asyncOp", True)
        start = functools.partial(
            communicator.collective,
            describe(name, tensors),
            lambda team, staging: prepare(team, staging, *arguments),
            results,
            is_async,
        )
        work = profiled(name, start)
        if is_async and _allow_inflight_collective_as_graph_input():  # compiled code then waits for it by its tensor
            for result in results:
                _register_work(result, work)
        if self._batch is not None:
            self._coalesced.append(work)
        return work


def _listed(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _flattened(lists: Any) -> Tensors:
    return [tensor for item in lists for tensor in _listed(item)]


def _op(opts: Any, otherwise: Any) -> Any:
    op = otherwise if opts is None or isinstance(opts, int | timedelta) else getattr(opts, "reduceOp", opts)
    return op if type(op) is dist.ReduceOp else dist.ReduceOp(op)


def _root(opts: Any, otherwise: int) -> int:
    return otherwise if opts is None else int(getattr(opts, "rootRank", opts))

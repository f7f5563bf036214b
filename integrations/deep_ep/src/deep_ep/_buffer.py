"""deep_ep.Buffer. Its parameters' names and order are DeepEP's, since callers use both."""

import contextlib
import math
import os
import weakref
from typing import Any

import torch

import gpunetio
from deep_ep import _low_latency, _normal
from deep_ep._config import Config
from deep_ep._streams import SideStream
from deep_ep.utils import EventHandle, EventOverlap
from gpunetio import moe

DEADLINE_VARIABLE, DEADLINE = "DEEP_EP_DEADLINE", 100  # seconds; ranks may be that far apart while an engine starts


class Buffer:
    """Expert dispatch and combine among a group's ranks, over any of gpunetio's rdma backends."""

    num_sms = 20
    """The most that the normal calls take, unless a `config` says otherwise."""

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool | None = None,
    ) -> None:
        """All ranks of the process group, or of the mpi4py `comm`, make it alike. It is on the current GPU."""
        if group is None and comm is None:
            raise ValueError("A Buffer needs a process group, or an mpi4py communicator as comm=.")
        if low_latency_mode and num_rdma_bytes <= 0:
            raise ValueError("low_latency_mode needs num_rdma_bytes, which get_low_latency_rdma_size_hint() gives.")
        self.group = comm if group is None else group
        self.num_nvl_bytes, self.num_rdma_bytes, self.low_latency_mode = num_nvl_bytes, num_rdma_bytes, low_latency_mode
        self.explicitly_destroy, self.enable_shrink = explicitly_destroy, enable_shrink
        on_gpu = torch.cuda.is_available()
        where: dict[str, Any] = (
            {"executor": "cuda", "gpu": torch.cuda.current_device()} if on_gpu else {"executor": "cpu"}
        )
        with contextlib.ExitStack() as undo:
            device = undo.enter_context(gpunetio.open("rdma", timeout=_deadline(), **where))
            p2p = allow_nvlink_for_low_latency_mode or not low_latency_mode
            self.team = undo.enter_context(gpunetio.Team(device, self.group, p2p=p2p))
            """The gpunetio team behind it. DeepEP has no such attribute."""
            self._normal = _normal.Normal(self.team, mask=enable_shrink)
            undo.callback(self._normal.close)
            self._low_latency = None
            if low_latency_mode:
                self._low_latency = _low_latency.LowLatency(self.team, num_rdma_bytes, mask=enable_shrink)
                undo.callback(self._low_latency.close)
            self._destroy = weakref.finalize(self, undo.pop_all().close)
        self.rank, self.group_size = self.team.rank, self.team.size
        self._side, self._device = SideStream(on_gpu), torch.device("cuda", where["gpu"]) if on_gpu else "cpu"
        self._scratch: Any = None

    def destroy(self) -> None:
        """Frees everything, and raises a failure that nobody has collected."""
        self._destroy()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask it to learn whether they may use fp8, which they may on any GPU."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets `num_sms` for all buffers."""
        if new_num_sms < 1:
            raise ValueError(f"num_sms must be 1 or more, not {new_num_sms}.")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        """An event after the current stream's work so far."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        """The default, for any number of ranks."""
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The `num_rdma_bytes` for these sizes, if a token chooses up to 16 experts."""
        return _low_latency.size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    def get_comm_stream(self) -> Any:
        """The one on which the normal calls run, with `async_finish`."""
        return self._side.stream

    def get_local_buffer_tensor(
        self, dtype: Any, size: Any = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Any:
        """Memory that holds none of the calls' state, so zeroing it between layers does no harm. With `use_rdma_buffer`
        it is where `get_next_low_latency_combine_buffer` lies. Else it is `num_nvl_bytes` that nothing else uses."""
        if use_rdma_buffer:
            memory = torch.from_dlpack(self._calls().arena.outputs)
        elif (memory := self._scratch) is None:
            memory = self._scratch = torch.zeros(self.num_nvl_bytes, dtype=torch.uint8, device=self._device)
        items = memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)[offset:]
        if size is not None and math.prod(size) > len(items):
            raise ValueError(f"The buffer has {len(items)} such elements from that offset on, not {math.prod(size)}.")
        return items if size is None else items[: math.prod(size)].view(size)

    def get_dispatch_layout(
        self,
        topk_idx: Any,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """The tokens for each rank, for each node of eight ranks (or None) and for each expert; whether each token goes
        to each rank; and an event."""

        def call() -> tuple[Any, ...]:
            return _normal.layout(topk_idx, num_experts, self.group_size)

        return self._side.run(call, [topk_idx], previous_event, async_finish)

    def dispatch(
        self,
        x: Any,
        handle: Any = None,
        num_tokens_per_rank: Any = None,
        num_tokens_per_rdma_rank: Any = None,
        is_token_in_rank: Any = None,
        num_tokens_per_expert: Any = None,
        topk_idx: Any = None,
        topk_weights: Any = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """The tokens that came, their local expert ids and weights, a list of each expert's count, a handle and an
        event. With a `handle` it repeats that routing, and gives only the tokens and the event."""
        if handle is None and (num_tokens_per_expert is None or is_token_in_rank is None):
            raise TypeError("dispatch() needs a handle, or else what get_dispatch_layout() gave.")
        if (handle is not None and topk_idx is not None) or (topk_weights is not None and topk_idx is None):
            raise TypeError("topk_weights go only with topk_idx, and neither goes with a handle.")
        routing, sms = (is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights), (config or self).num_sms

        def call() -> tuple[Any, ...]:
            if handle is not None:
                return self._normal.repeat(x, handle, sms)
            return self._normal.dispatch(x, *routing, expert_alignment, num_worst_tokens, sms)

        return self._side.run(call, [x, routing], previous_event, async_finish)

    def combine(
        self,
        x: Any,
        handle: Any,
        topk_weights: Any = None,
        bias: Any = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """The sum of each token's rows and of `bias`, with no weights; the sum of its `topk_weights`; and an event."""

        def call() -> tuple[Any, ...]:
            return self._normal.combine(x, handle, topk_weights, bias, (config or self).num_sms)

        return self._side.run(call, [x, topk_weights, bias], previous_event, async_finish)

    internode_dispatch, internode_combine = dispatch, combine

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """Nothing needs cleaning. As in DeepEP, it waits for each rank that is not masked."""
        self._calls().streams.follow()
        launch = self._calls().arena.barrier()
        if not self._side.stream:  # CPU tensors are used with no stream
            launch.wait(math.inf)

    def low_latency_dispatch(
        self,
        x: Any,
        topk_idx: Any,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Any = None,
        dispatch_wait_recv_cost_stats: Any = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Any = None,
    ) -> tuple[Any, ...]:
        """Each local expert's rows (with fp8, a pair with their scales), their counts, a handle, an event, and with
        `return_recv_hook` the function that receives. Two results may be in use at once."""
        _refuse(use_nvfp4=use_nvfp4, x_global_scale=x_global_scale is not None)
        if use_fp8 and use_ue8m0 and not round_scale:
            raise ValueError("use_ue8m0 needs round_scale=True.")
        scale_format = "ue8m0" if use_ue8m0 else "power_of_two" if round_scale else "float32"
        got, handle, hook = self._calls().dispatch(
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            cumulative_local_expert_recv_stats,
            dispatch_wait_recv_cost_stats,
            return_recv_hook,
            **({"fp8": True, "scale_format": scale_format, "scales_in_columns": True} if use_fp8 else {}),
        )
        return (got.tokens, got.scales) if use_fp8 else got.tokens, got.counts, handle, _event(async_finish), hook

    def low_latency_combine(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Any = None,
        combine_wait_recv_cost_stats: Any = None,
        *,
        overlap: bool = False,
        **overlap_options: Any,
    ) -> tuple[Any, ...]:
        """The weighted sum of each token's rows, an event, and the hook or None. `use_logfmt` allows a lossy format,
        which this never uses."""
        _refuse(overlap=overlap, **{name: value is not None for name, value in overlap_options.items()})
        options = zero_copy, return_recv_hook, out, combine_wait_recv_cost_stats
        combined, hook = self._calls().combine(x, topk_idx, topk_weights, handle, *options)
        return combined, _event(async_finish), hook

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Any:
        """Where that dispatch's experts may write, once, for a combine with `zero_copy=True`."""
        return _low_latency.checked(handle).dispatched.outputs

    def low_latency_query_mask_buffer(self, mask_status: Any) -> None:
        """Sets it to 1 for each masked rank, and to 0 for the others."""
        flags = [torch.from_dlpack(arena.mask_flags) for arena in self._maskable()]
        mask_status.copy_(torch.stack(flags).any(0) if flags else torch.zeros_like(mask_status))

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """To unmask a rank, all ranks call it at the same place among their calls, that one too."""
        for arena in self._maskable():
            if not mask:
                arena.unmask(None if rank_to_mask == self.rank else rank_to_mask).wait(math.inf)
            elif rank_to_mask != self.rank:
                arena.mask(rank_to_mask).wait(math.inf)

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks all. Every living rank calls it; one that is dead, or does not come, is masked again."""
        for arena in self._maskable():
            arena.unmask().wait(math.inf)

    def _calls(self) -> _low_latency.LowLatency:
        if not self._low_latency:
            raise gpunetio.UsageError("This call needs a Buffer that was made with low_latency_mode=True.")
        return self._low_latency

    def _maskable(self) -> list[moe.Arena]:
        """The current stream then follows all of their calls."""
        if not self.enable_shrink:
            raise gpunetio.UsageError("Masks need a Buffer that was made with enable_shrink=True.")
        self._side.follow()
        if not self._low_latency:
            return self._normal.arenas
        self._low_latency.streams.follow()
        return [self._low_latency.arena, *self._normal.arenas]


def _event(async_finish: bool) -> EventOverlap:
    return EventOverlap(EventHandle() if async_finish else None)


def _refuse(**options: bool) -> None:
    if used := [name for name, is_used in options.items() if is_used]:
        raise NotImplementedError(f"gpunetio-deep-ep lacks {' and '.join(used)}. Turn that off in the engine.")


def _deadline() -> float:
    text = os.environ.get(DEADLINE_VARIABLE, "").strip() or str(DEADLINE)
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    raise gpunetio.ConfigError(f"{DEADLINE_VARIABLE} must be a number of seconds over 0, not {text!r:.60}.")

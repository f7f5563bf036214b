"""DeepEP's low-latency calls, on one arena. Their sizes come only with each call, when a rank may be lost already."""

from collections.abc import Callable
from typing import Any

import torch

import gpunetio
from deep_ep._streams import CallersStreams
from gpunetio import moe

HINTED_TOP_K = 16  # a size hint is not told how many experts a token chooses

Hook = Callable[[], None]


def size_hint(max_tokens: int, hidden: int, ranks: int, experts: int) -> int:
    """Half of a buffer's bytes are the arena's, and a quarter each of its two buffers for outputs."""
    sizes: dict[str, Any] = {"experts": experts, "hidden": hidden, "top_k": HINTED_TOP_K, "max_tokens": max_tokens}
    staging = max(moe.staging_bytes(ranks, **sizes, mask=mask) for mask in (False, True))
    return max(2 * staging, 4 * experts * max_tokens * 2 * hidden)


class Handle(tuple[Any, ...]):
    """The five items that callers read, and what only a combine needs."""

    exchange: moe.Exchange
    dispatched: moe.Dispatched
    ids: Any
    ids_version: int


class LowLatency:
    def __init__(self, team: gpunetio.Team, nbytes: int, *, mask: bool) -> None:
        self.arena = moe.Arena(team, nbytes // 2, output_bytes=nbytes // 4, mask=mask)
        self.streams = CallersStreams(team.device.info.executor == "cuda")
        self._exchanges: dict[tuple[object, ...], moe.Exchange] = {}

    def dispatch(
        self, x: Any, ids: Any, max_tokens: int, experts: int, totals: Any, waits: Any, split: bool, **cast: Any
    ) -> tuple[moe.Dispatched, Handle, Hook | None]:
        exchange = self._exchange(max_tokens, x.shape[-1], experts, ids.shape[-1], x.dtype)
        self.streams.follow()
        result = exchange.dispatch(x.detach(), ids, split=split, waits=self._own_row(waits), **cast)
        got = result.early if split else result
        handle = Handle((got.sources, got.ranges.view(torch.int64)[..., 0], max_tokens, x.shape[-1], experts))
        handle.exchange, handle.dispatched, handle.ids, handle.ids_version = exchange, got, ids, _version(ids)

        def count() -> None:
            if totals is not None:
                totals.add_(got.counts)

        if not split:
            count()
        return got, handle, self._hook(result, count) if split else None

    def combine(
        self, x: Any, ids: Any, weights: Any, handle: Any, zero_copy: bool, split: bool, out: Any, waits: Any
    ) -> tuple[Any, Hook | None]:
        got = checked(handle).dispatched
        self.streams.follow()
        if ids is not handle.ids or _version(ids) != handle.ids_version:  # a choice may have been dropped since
            weights = weights.where(ids >= 0, 0)
        y, waits = got.outputs if zero_copy else x.detach(), self._own_row(waits)
        result = handle.exchange.combine(y, got, weights.detach(), split=split, out=out, waits=waits)
        return (result.early, self._hook(result, lambda: None)) if split else (result, None)

    def close(self) -> None:
        self._exchanges.clear()
        self.arena.close()

    def _exchange(self, max_tokens: int, hidden: int, experts: int, top_k: int, dtype: Any) -> moe.Exchange:
        if (key := (max_tokens, hidden, experts, top_k, dtype)) not in self._exchanges:
            sizes: dict[str, Any] = {"experts": experts, "hidden": hidden, "top_k": top_k, "max_tokens": max_tokens}
            try:
                self._exchanges[key] = moe.Exchange(self.arena, **sizes, dtype=dtype)
            except gpunetio.UsageError as error:
                error.add_note("The arena is half of num_rdma_bytes, which get_low_latency_rdma_size_hint() gives.")
                raise
        return self._exchanges[key]

    def _hook(self, pending: moe.Pending[Any], then: Hook) -> Hook:
        def hook() -> None:
            self.streams.follow()
            pending.receive()
            then()

        return hook

    def _own_row(self, waits: Any) -> Any:
        return waits[self.arena.team.rank] if waits is not None and waits.ndim == 2 else waits


def checked(handle: Any) -> Handle:
    if not isinstance(handle, Handle):
        raise TypeError(f"handle must be the very one that low_latency_dispatch() gave, not {handle!r:.60}.")
    return handle


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)

"""DeepEP's normal calls, in which a token comes once to each rank, on exchanges that grow to fit."""

import contextlib
from typing import Any, NamedTuple

import torch

import gpunetio
from deep_ep._config import RANKS_ON_A_NODE
from gpunetio import moe

FEWEST_TOKENS, MOST_TOKENS = 128, 65536
MOST_CHOICES = 32


class Route(NamedTuple):
    """The last item of a handle."""

    dispatched: moe.Dispatched
    experts: int
    top_k: int
    max_tokens: int


def layout(ids: Any, experts: int, ranks: int) -> tuple[Any, ...]:
    """An id that is out of range counts nowhere. The dispatch reports it."""
    if experts % ranks:
        raise gpunetio.UsageError(f"{experts} experts do not divide among {ranks} ranks.")
    ids = ids.long().where((ids >= 0) & (ids < experts), experts)
    by_expert = ids.new_zeros(experts + 1).index_add_(0, ids.reshape(-1), ids.new_ones(ids.numel()))[:-1].int()
    reached = ids.new_zeros((len(ids), ranks + 1), dtype=torch.bool).scatter_(1, ids // (experts // ranks), True)
    reached, by_node = reached[:, :-1].contiguous(), None
    if ranks > RANKS_ON_A_NODE and not ranks % RANKS_ON_A_NODE:
        by_node = reached.unflatten(1, (-1, RANKS_ON_A_NODE)).any(2).sum(0, dtype=torch.int32)
    return reached.sum(0, dtype=torch.int32), by_node, by_expert, reached


class Normal:
    def __init__(self, team: gpunetio.Team, *, mask: bool) -> None:
        self._team, self._mask = team, mask
        self._exchanges: dict[tuple[object, ...], moe.Exchange] = {}

    @property
    def arenas(self) -> list[moe.Arena]:
        return [exchange.arena for exchange in self._exchanges.values()]

    def dispatch(
        self, x: Any, reached: Any, by_expert: Any, ids: Any, weights: Any, alignment: int, worst: int, sms: int
    ) -> tuple[Any, ...]:
        (x, scales), team, experts = _parts(x), self._team, len(by_expert)
        choices = _first_experts(reached, experts) if ids is None else ids.contiguous()
        keywords = {"scales": scales, "weights": _plain(weights), "by_rank": True, "capacity": worst or None}
        sizes = x, experts, choices.shape[1]
        exchange = self._exchange(*sizes, sms, -(-worst // team.size))
        try:
            got = exchange.dispatch(x, choices, **keywords)
        except gpunetio.Error as error:
            if worst or not hasattr(error, "too_many_tokens"):  # with no wait on the host, the others cannot know
                raise
            exchange = self._exchange(*sizes, sms, exchange.max_tokens + 1)
            got = exchange.dispatch(x, choices, **keywords)

        counts = [] if worst else got.sizes
        if ids is None and not worst:
            totals = by_expert.clone()
            team.all_reduce(totals).wait()
            counts = totals.view(team.size, -1)[team.rank].tolist()
        before = got.from_ranks.new_full((team.size, team.size), -1)
        before[:, team.rank] = got.from_ranks.cumsum(0)
        route = Route(got.route(), experts, exchange.top_k, exchange.max_tokens)
        return (
            _joined(got),
            None if ids is None else got.expert_ids.long(),
            None if weights is None else got.weights,
            [count + -count % alignment for count in counts],
            (before, None, None, got.sources, reached, route),
        )

    def repeat(self, x: Any, handle: Any, sms: int) -> tuple[Any, ...]:
        (x, scales), route = _parts(x), _route_of(handle)
        exchange = self._exchange(x, route.experts, route.top_k, sms, route.max_tokens, agrees=False)
        return _joined(exchange.repeat(x, route.dispatched, scales=scales)), None, None, None, None

    def combine(self, x: Any, handle: Any, weights: Any, bias: Any, sms: int) -> tuple[Any, ...]:
        route, biases = _route_of(handle), bias if isinstance(bias, tuple | list) else [bias]
        exchange = self._exchange(x, route.experts, route.top_k, sms, route.max_tokens, agrees=False)
        added = [_plain(one) for one in biases if one is not None]
        result = exchange.combine(_plain(x), route.dispatched, add=added, extras=_plain(weights))
        return (result, None) if weights is None else tuple(result)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for exchange in self._exchanges.values():
                closing.callback(exchange.close)

    def _exchange(self, x: Any, experts: int, top_k: int, sms: int, at_least: int, agrees: bool = True) -> moe.Exchange:
        """All ranks come here with the same `at_least`. If a new one is needed, it `agrees` on room for each's `x`."""
        dtype = torch.float16 if x.dtype == torch.float16 else torch.bfloat16
        exchange = self._exchanges.get(key := (x.shape[-1], experts, top_k, dtype))
        if not exchange or exchange.max_tokens < at_least:
            most = torch.tensor([max(at_least, len(x) * agrees, FEWEST_TOKENS)], device=x.device)
            self._team.all_reduce(most, "max").wait()
            room = min(1 << (int(most) - 1).bit_length(), MOST_TOKENS)
            if exchange:
                self._exchanges.pop(key).close()
            sizes = {"experts": experts, "hidden": x.shape[-1], "top_k": top_k, "max_tokens": room}
            exchange = moe.Exchange(self._team, **sizes, dtype=dtype, mask=self._mask, sum_order="host")
            self._exchanges[key] = exchange
        exchange.sms = sms
        return exchange


def _first_experts(reached: Any, experts: int) -> Any:
    """Ids that take each token to just those ranks."""
    ranks = reached.shape[1]
    ids = torch.arange(0, experts, experts // ranks, device=reached.device).where(reached, -1)
    if ranks > MOST_CHOICES and bool((reached.sum(1) > MOST_CHOICES).any()):
        raise gpunetio.UsageError(f"A token may go to {MOST_CHOICES} ranks at most.")
    return ids.topk(MOST_CHOICES).values if ranks > MOST_CHOICES else ids


def _route_of(handle: Any) -> Route:
    if not (isinstance(handle, tuple | list) and handle and isinstance(handle[-1], Route)):
        raise TypeError(f"handle must be one that dispatch() gave, not {handle!r:.60}.")
    return handle[-1]


def _plain(tensor: Any) -> Any:
    return None if tensor is None else tensor.detach().contiguous()


def _parts(x: Any) -> tuple[Any, Any]:
    return (_plain(x[0]), _plain(x[1])) if isinstance(x, tuple) else (_plain(x), None)


def _joined(got: moe.Dispatched) -> Any:
    return got.tokens if got.scales is None else (got.tokens, got.scales)

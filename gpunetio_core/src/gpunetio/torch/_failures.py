"""Puts a team's failures into PyTorch's errors and words."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

import gpunetio

MOST_NAMED = 8


class Place(NamedTuple):
    """This process in a group."""

    rank: int
    global_ranks: Sequence[int]

    def name(self, rank: int) -> str:
        whole = self.global_ranks[rank]
        return f"rank {rank}" if whole == rank else f"rank {rank} (global rank {whole})"


def describe(call: str, tensors: Sequence[Any]) -> str:
    if not tensors or tensors[0].is_nested:
        return call
    return f"{call} of {tuple(tensors[0].shape)} {str(tensors[0].dtype).removeprefix('torch.')}"


def is_loss(error: BaseException | None) -> bool:
    return isinstance(error, gpunetio.TeamError) and error.is_loss


def backend_error(what: str, error: gpunetio.Error, place: Place, dead: Mapping[int, str]) -> Exception:
    """Its `ranks` are the global ranks that were lost, late or in disagreement."""
    blamed: Sequence[int] = getattr(error, "ranks", ())
    # Tools look for gloo's words for a lost peer and for a timeout.
    if is_loss(error):
        cause = (
            f"The group lost {', '.join(map(place.name, blamed[:MOST_NAMED]))}. Connection closed by peer, or "
            f"given up. {dead.get(blamed[0], 'Another rank found that out.')} Call gpunetio.torch.shrink() on the "
            "living ranks, or destroy the group."
        )
    else:
        renumbered = [rank for rank in blamed[:MOST_NAMED] if place.global_ranks[rank] != rank]
        words = "Timed out waiting. " * (getattr(error, "status", None) == "timeout") + str(error)
        cause = " ".join([words, *(f"Rank {r} is global rank {place.global_ranks[r]}." for r in renumbered)])
    raised: Exception = dist.DistBackendError(f"{what} failed on {place.name(place.rank)}. {cause}")
    vars(raised)["ranks"] = tuple(place.global_ranks[rank] for rank in blamed)
    raised.__cause__ = error
    return raised


@contextlib.contextmanager
def starting(place: Place) -> Iterator[None]:
    try:
        yield
    except gpunetio.Error as error:
        raise backend_error("Starting a gpunetio group", error, place, {}) from error

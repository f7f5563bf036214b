"""A team's sends and receives from Python."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from gpunetio._core.buffer import Buffer
from gpunetio._core.handle import pack
from gpunetio._core.kernels.launch import Launch
from gpunetio._errors import UsageError
from gpunetio._native import ffi, lib
from gpunetio._runtime._launch import Argument
from gpunetio.team import _geometry
from gpunetio.team._joining import Ticket
from gpunetio.team._member import Member
from gpunetio.team._operands import check_tag, element_in, element_named, locate

Item = tuple[Any, int] | tuple[Any, int, int]
TRANSFER_BYTES = ffi.sizeof("gpunetio_team_transfer")


class Transfers(Member):
    """They match in order for each peer and tag, and take no turn among the collectives."""

    def send(self, x: Any, rank: int, stream: object = None, *, tag: int = 0) -> Launch:
        """Holds the stream until that rank has received `x`, into memory of the same shape and type."""
        return self.exchange([(x, rank, tag)], [], stream)

    def recv(self, x: Any, rank: int, stream: object = None, *, tag: int = 0) -> Launch:
        """Fills `x` from that rank's next send with this tag."""
        return self.exchange([], [(x, rank, tag)], stream)

    def exchange(self, sends: Iterable[Item], recvs: Iterable[Item], stream: object = None) -> Launch:
        """Each is a list of `(x, rank)` or `(x, rank, tag)`. All are under way at once, so a ring cannot deadlock."""
        earlier = self._earlier_failure()
        listed = [(item, True) for item in sends] + [(item, False) for item in recvs]
        if len(listed) > lib.GPUNETIO_TEAM_MOST_TRANSFERS:
            raise earlier or UsageError(
                f"One exchange takes {lib.GPUNETIO_TEAM_MOST_TRANSFERS} sends and receives, not {len(listed)}. Split "
                "it alike on both ends, or use all_to_all."
            )
        routes: list[dict[str, int]] = []
        refusal: Exception | None = earlier
        for item, is_send in listed:
            try:
                routes.append(self._route(item, is_send, routes))
            except (TypeError, UsageError) as error:
                refusal = refusal or error
        tickets = [self._ticket(route) for route in routes] if self._local else []
        try:
            if refusal:
                raise refusal
            places = [self._locate(item[0], is_send) for item, is_send in listed]
            _check_apart([route | fields for route, (fields, *_) in zip(routes, places, strict=True)])
            launch = self._launch(routes, places, stream)
        except Exception:
            self._check_open()
            refused = [({"fault": lib.GPUNETIO_TEAM_FAULT_WITHDRAWN}, None, False)] * len(routes)
            self._withdraw(lambda stream: self._launch(routes, refused, stream), stream, tickets)
            raise
        return self._issued(launch, tickets, blocks=stream is None and any(is_host for *_, is_host in places))

    def probe(self, tag: int = 0) -> list[int]:
        """The ranks whose send with this tag is waiting for a receive here. One shows within about a millisecond, and
        is gone once its receive has ended. This waits for nothing."""
        self._check_open()
        return self._settled.staging.offering_members(check_tag(tag))

    def _route(self, item: Item, is_send: bool, earlier: Sequence[dict[str, int]]) -> dict[str, int]:
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise TypeError(f"A send or receive is (x, rank) or (x, rank, tag), not {item!r:.60}.")
        tag = check_tag(item[2]) if len(item) == 3 else 0
        route = {"rank": self._workspace.check_rank(item[1]), "tag": tag, "is_send": is_send}
        alike = (number for number, other in enumerate(earlier, 1) if route.items() <= other.items())
        return route | {"after": max(alike, default=0)}

    def _ticket(self, route: dict[str, int]) -> Ticket:
        own, peer = self._workspace.rank, route["rank"]
        ends = (own, peer) if route["is_send"] else (peer, own)
        return Ticket((self._name, ends, route["tag"]), route["is_send"], (False, True))

    def _locate(self, x: Any, is_send: bool) -> tuple[dict[str, int], object, bool]:
        """Its fields, what keeps its memory, and whether it is a plain host array."""
        executor = self.device._executor
        if isinstance(x, Buffer):
            if x.device._executor is not executor or (x._readonly and not is_send):
                raise UsageError(f"{x!r} is read-only, or on another executor or GPU. Pass one of this team's device.")
            view, element = x._view(), element_named(x._type_name, x.dtype.itemsize)
            address, kept, is_host = view.address, view.owner, False
        else:
            address, kept, view = locate(executor, x, "x", writes=not is_send)
            element, is_host = element_in(view), view.gpu is None
        sizes = {"bytes": math.prod(view.shape) * element.itemsize, "shape": element.with_shape(view.shape)}
        return {"address": address, "nan": element.nan, **sizes}, kept, is_host

    def _launch(self, routes: Sequence[dict[str, int]], places: Sequence[tuple[Any, ...]], stream: object) -> Launch:
        kernels, is_few = self._workspace.connections.kernels, len(routes) <= lib.GPUNETIO_TEAM_FEW_TRANSFERS
        room = lib.GPUNETIO_TEAM_FEW_TRANSFERS if is_few else lib.GPUNETIO_TEAM_MOST_TRANSFERS
        data = b"".join(
            pack("gpunetio_team_transfer", **route, **place[0]) for route, place in zip(routes, places, strict=True)
        )
        listed = Argument(data.ljust(room * TRANSFER_BYTES, b"\0"), places)
        threads = _geometry.threads_for(self.device._executor, _geometry.THREADS)
        return (kernels.exchange_few if is_few else kernels.exchange_many)(
            1, threads, (self, listed, len(routes)), stream
        )


def _check_apart(transfers: Sequence[dict[str, int]]) -> None:
    for number, one in enumerate(transfers):
        for other in transfers[:number] if not one["is_send"] else ():  # the sends come first
            if max(one["address"], other["address"]) < min(t["address"] + t["bytes"] for t in (one, other)):
                raise UsageError("A receive's memory overlaps that of another send or receive. Give each its own.")

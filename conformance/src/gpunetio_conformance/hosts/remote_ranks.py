"""The ranks that a team has on the other host, and the store that they keep for it."""

from gpunetio_conformance.hosts import operations as ops
from gpunetio_conformance.hosts.remote import OtherHost
from gpunetio_conformance.ranks import orders
from gpunetio_conformance.ranks.host import Blow
from gpunetio_conformance.ranks.store import Access, Found, Store


class RemoteHost:
    def __init__(self, host: OtherHost, plan: orders.Plan) -> None:
        self._host = host
        host.ask(ops.NewRanks(plan=plan))
        self.store = Store(self._access)

    def start(self, rank: int, order: orders.Order, data: bytes) -> None:
        self._host.ask(ops.Start(rank=rank, order=order), data)

    def collect(self, rank: int, seconds: float) -> orders.Answered | None:
        reply, data = self._host.ask(ops.Collect(rank=rank, seconds=seconds))
        return (reply.answer, data) if reply.answer else None

    def strike(self, rank: int, blow: Blow) -> None:
        self._host.ask(ops.Strike(rank=rank, blow=blow))

    def _access(self, access: Access) -> Found:
        return Found.model_validate_json(self._host.ask(ops.UseStore(access=access))[1])

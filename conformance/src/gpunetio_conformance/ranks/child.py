"""A rank in a process of its own, which a test can kill or stop. Run as a module, this is that process."""

import contextlib
import functools
import os
import sys
from pathlib import Path

from pydantic import TypeAdapter

from gpunetio_conformance.processes import Child, die_with_parent, parent
from gpunetio_conformance.ranks import orders
from gpunetio_conformance.ranks.rank import Rank, join
from gpunetio_conformance.ranks.store import Folder, Store


class ChildRank:
    def __init__(self, plan: orders.Plan, rank: int, backend: str | None, executor: str | None, store: Folder) -> None:
        # Left to choose its executor, a child could pass on the CPU unseen.
        variables = {"GPUNETIO_EXECUTOR": executor} if executor else {}
        variables |= {"PYTHONSAFEPATH": "1"} if sys.flags.safe_path else {}
        arguments = plan.model_dump_json(), str(rank), backend or "", str(store.path)
        self.process = Child(__name__, *arguments, env=os.environ | variables)

    def perform(self, order: orders.Order, data: bytes) -> orders.Answered:
        for frame in (order.model_dump_json().encode(), data):
            self.process.connection.send_bytes(frame)
        return orders.Answer.model_validate_json(self.process.receive()), self.process.receive()

    def close(self) -> None:
        self.process.__exit__()


def main(plan: str, number: str, backend: str, folder: str) -> None:
    die_with_parent()
    store = Store(Folder(Path(folder)).access)
    rank = Rank(functools.partial(join, orders.Plan.model_validate_json(plan), int(number), backend or None, store))
    any_order: TypeAdapter[orders.Order] = TypeAdapter(orders.AnyOrder)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            answer, data = rank.perform(any_order.validate_json(parent().recv_bytes()), parent().recv_bytes())
            parent().send_bytes(answer.model_dump_json().encode())
            parent().send_bytes(data)


if __name__ == "__main__":
    main(*sys.argv[1:])

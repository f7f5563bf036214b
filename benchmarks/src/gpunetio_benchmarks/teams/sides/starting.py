"""Our side of team-start."""

import time
from typing import Any

import gpunetio
from gpunetio_benchmarks.teams.sides.ours import HOST_TIMEOUT, Ours, open_device
from gpunetio_benchmarks.teams.sides.side import KIB


class Starting(Ours):
    def start(self, p2p: bool) -> dict[str, Any]:
        """The seconds that each step took, and the backend to a peer."""
        self.place.gather(None)
        began = time.perf_counter()
        device = open_device(self.on_gpu)
        opened = time.perf_counter()
        self._team = team = gpunetio.Team(device, self.group, timeout=HOST_TIMEOUT, p2p=p2p)
        made = time.perf_counter()
        data, operands = team.alloc(KIB, "float32"), self._operands(KIB)
        data.write(operands.of_rank[team.rank])
        team.all_reduce(data, "sum", self.stream).wait()
        used = time.perf_counter()
        operands.verify_bits(f"sum at rank {team.rank}", data.read(), 1)
        backend = team.queue((team.rank + 1) % team.size).backend
        return {"open": opened - began, "team": made - opened, "first use": used - made, "backend": backend}

    def _open(self, *_: Any) -> int:
        return self._join()

"""A process group for torchft."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from gpunetio.torch import _connecting
from gpunetio.torch._failures import Place
from gpunetio.torch._group import Group

__all__ = ["ProcessGroup"]


class ProcessGroup(ProcessGroupWrapper):
    """Give it to torchft's `Manager` in place of `ProcessGroupNCCL` or `ProcessGroupGloo`."""

    _pg: Group | None

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        """`timeout` is for each call, and for `configure`."""
        super().__init__(timeout)
        self._failure: Exception | None = None

    def errored(self) -> Exception | None:
        """Waits for this rank's collectives. If one failed unseen, as on a GPU, the group is aborted until it is
        configured again."""
        if (group := self._pg) and (error := group.collect()):
            self.abort()
            self._failure = dist.DistBackendError(f"The group was aborted. {error}")
        return self._failure

    def abort(self, errored: bool = True) -> None:
        """Ends its calls at once, from any thread."""
        self._failure = dist.DistBackendError("The group was aborted.") if errored else None
        super().abort(errored)

    def shutdown(self) -> None:
        """Lets its calls end, and then closes it."""
        group, self._pg = self._pg, None
        if group:
            group.shutdown()

    def set_timeout(self, timeout: timedelta) -> None:
        """It also affects calls under way."""
        self._timeout = timeout
        if self._pg:
            self._pg.set_timeout(timeout)

    def getBackendName(self) -> str:
        """Always "torchft-gpunetio"."""
        return "torchft-gpunetio"

    def _create_pg(self, store: Any, rank: int, world_size: int) -> Group:
        place = Place(rank, range(world_size))
        return Group(store, place, self._timeout, *_connecting.connect(store, place, self._timeout))

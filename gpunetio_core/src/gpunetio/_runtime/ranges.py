"""NVTX ranges, while a profiler such as Nsight Systems listens."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

from gpunetio._errors import FallbackWarning

DOMAIN = "gpunetio"


class Ranges:
    def __init__(self, nvtx: Any) -> None:
        self._nvtx = nvtx

    def push(self, name: str) -> None:
        self._nvtx.push_range(name, domain=DOMAIN)

    def pop(self) -> None:
        self._nvtx.pop_range(domain=DOMAIN)


def find() -> Ranges | None:
    """A profiler names its library in this variable. With none, a launch pays nothing."""
    if not os.environ.get("NVTX_INJECTION64_PATH"):
        return None
    try:
        import nvtx
    except ImportError:
        warnings.warn("The profiler gets no ranges from gpunetio: pip install nvtx.", FallbackWarning, stacklevel=1)
        return None
    return Ranges(nvtx)


@contextlib.contextmanager
def around(ranges: Ranges | None, name: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if ranges:
            ranges.push(name)
            stack.callback(ranges.pop)
        yield

"""How calls look to PyTorch's profiler and compiler."""

import itertools
import time
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch
from torch._C._dynamo import eval_frame

from gpunetio.torch._work import Work, in_background

PAUSE = 0.0001  # seconds between looks at a call that is being profiled


def profiled(name: str, start: Callable[[], Work]) -> Work:
    """The range lasts until the call has ended, as gloo's does."""
    with torch.profiler.record_function(f"gpunetio:{name}") as span:
        work = start()
        if work.can_be_polled:
            ended = torch.futures.Future()
            span._call_end_callbacks_on_future(ended)
            in_background(lambda: _complete_after(work, ended))
    return work


def _complete_after(work: Work, future: Any) -> None:
    """A failure is left for the program to collect."""
    while not work.is_completed():
        time.sleep(PAUSE)
    future.set_result(None)


def hide_from_compiler(members: Iterable[object]) -> None:
    """torch.compile traces any Python that runs within a compiled function, also what DDP's C++ calls back. This is
    torch.compiler.disable for those that are functions, without its cost on each call."""
    skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
    for member in members:
        if isinstance(member, FunctionType):
            eval_frame.set_code_exec_strategy(member.__code__, skip)
            vars(member)["_torchdynamo_disable"] = True


def members_of(owner: type) -> list[object]:
    """Its subclasses' too."""
    return [*vars(owner).values(), *itertools.chain(*map(members_of, owner.__subclasses__()))]

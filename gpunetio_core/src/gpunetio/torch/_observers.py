"""How calls look to PyTorch's profiler and compiler."""

import itertools
import threading
from collections.abc import Callable, Iterable
from types import FunctionType

import torch
from torch._C._dynamo import eval_frame

from gpunetio.torch._work import DONE, Work


def profiled(name: str, start: Callable[[], Work]) -> Work:
    """The range covers the start of the call, as NCCL's does. One that outlasted the profiler would crash it."""
    if not torch.autograd._profiler_enabled():
        return start()
    with torch.profiler.record_function(f"gpunetio:{name}") as span:
        if (work := start()) is not DONE:
            # The profiler takes a range for asynchronous if another thread ends it.
            started = torch.futures.Future()
            span._call_end_callbacks_on_future(started)
            ending = threading.Thread(target=started.set_result, args=[None])
            ending.start()
            ending.join()
    return work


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

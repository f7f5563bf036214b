"""The launch path, in csrc/launch."""

from collections.abc import Callable
from typing import Any

CAPTURED: int
FAILED: int  # it has ended, and keeps its arguments and outcome until `_release`
ENDED: int

class Control:
    run: Callable[[Any], object] | None
    def __init__(
        self, run: Callable[[Any], object], getsignal: Callable[[int], object], main_thread: int, /
    ) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    def soon(self, item: object, /) -> None:
        """Calls `run(item)` under the lock: now if it is free, else when its holder leaves."""
    def is_held(self) -> bool: ...
    def after_fork(self) -> None: ...

class Owner:
    device: Any
    stream: Stream | None  # for launches that name none
    needs_preparing: bool  # each launch then calls device._prepare_launch() first
    ranges: Any  # if it is set, each launch lies between its push(name) and pop()
    launches: int
    def __init__(self, device: object, seed: int, /) -> None: ...
    def keep_launches(self, count: int, /) -> None:
        """So many of the latest, which is 0 or a power of two."""
    def history(self) -> list[tuple[str, int, int]]:
        """Oldest first: each kernel's name, its start by `time.monotonic_ns`, and its outcome's number."""

class Stream:
    _handle: int
    _follows_caller: bool  # its launches come after the caller's stream's work so far, or join its capture
    def __init__(self, launcher: Launcher, handle: int, /) -> None: ...

class Argument:
    users: frozenset[Any] | None  # the devices, queues and teams that a kernel reaches through it
    def __init__(
        self,
        data: bytes,
        kept: object,
        *,
        owner: Owner = ...,
        users: frozenset[Any] = ...,
        guards: tuple[tuple[Callable[[], object], object], ...] = ...,
        stamp_at: int = -1,
        follows_caller: bool = False,
    ) -> None: ...

class Launch:
    _state: int
    _kernel: Any
    _owner: Owner
    _fault: str | None
    _failure: Any
    _stream: int
    _outcome: int
    _named_stream: bool
    _killed: bool
    def release_arrays(self) -> None: ...
    def _arguments(self) -> list[Argument]: ...
    def _ends_within(self, seconds: float, /) -> bool:
        """Ctrl-C is held back meanwhile."""
    def _join(self, stream: int, /) -> None:
        """Makes that stream's later work come after it."""
    def _kill(self) -> None:
        """Stops it where it is, if the executor can."""
    def _release(self) -> None: ...

class Launcher:
    failed: list[Any]
    ended: int  # how many launches have
    is_watched: bool  # unless it is, a launch calls executor.watch() first
    def __init__(
        self,
        executor: object,
        caller_streams: Callable[[], int | tuple[int, int]],
        mark_type: type[Launch],
        library: str,
        context: int,
        outcomes: int,
        capacity: int,
        /,
    ) -> None: ...
    def poll(self) -> int:
        """Retires the launches that have ended, and counts the rest."""
    def pending(self) -> list[Any]: ...
    def mark(self, stream: int, arguments: list[Argument], kept: object, /) -> Any:
        """A launch of nothing, at the stream's end."""
    def is_busy(self, stream: int, /) -> bool: ...
    def after_fork(self) -> None: ...

class TensorKinds:
    """The classes and element types of PyTorch's tensors that have passed Python's whole check for one use. The launch
    path takes another such tensor if it is plain, contiguous, aligned, and wholly in memory that kernels can write."""

    def __init__(self, launcher: Launcher, gpu: int, alignment: int, /) -> None:
        """`gpu` is -1 for the cpu executor."""
    def add(self, tensor: object, address: int, /) -> None:
        """Does nothing unless the launch path takes it too, and finds that address."""

class Repeats:
    """A team's calls that work in place on a tensor."""

    kinds: TensorKinds
    def __init__(self, kinds: TensorKinds, uncollected: dict[Any, None], failures: memoryview, /) -> None: ...
    def add(
        self,
        tensor: object,
        op: str,
        tag: int,
        kernel: Kernel,
        blocks: int,
        threads: int,
        values: tuple[object, ...],
        failures_seen: int,
        /,
    ) -> None:
        """The kernel takes `values`, and then the tensor."""
    def start(self, tensor: object, op: str, tag: int, stream: object, /) -> Any:
        """A launch. Gives None for a call unlike those added, one that must block, or if a failure has shown itself."""

class Kernel:
    _starts_early: bool  # from sm_90, for one that calls platform::await_previous_kernel
    def __init__(
        self,
        launcher: Launcher,
        owner: Owner,
        launch_type: type[Launch],
        handle_type: type,
        function: int,
        capped_function: int,
        max_threads: int,
        parameters: list[tuple[str, int, int, str, Callable[[Any], Argument | bytes | int], TensorKinds | None]],
        name: str,
        /,
    ) -> None: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...

"""One queue's place on the proxy thread."""

import contextlib
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import Doorbell, Drain, HostThread, QueueRequest
from gpunetio_verbs_open._native import ffi, lib


def start(
    thread: HostThread,
    request: QueueRequest,
    doorbell: Doorbell,
    constants: dict[str, Any],
    depth: int,
    verbs: tuple[int, int],
    undo: contextlib.ExitStack,
) -> Any:
    """`verbs` is the addresses of the ibv_qp and of its one ibv_cq. WQEs are relayed until `undo` runs.
    Gives the native relay."""
    pointers = dict(zip(("qp", "cq", "report"), (*verbs, request.report), strict=True))
    fields = {name: ffi.cast("void*", address) for name, address in pointers.items()}
    relay = lib.gpunetio_proxy_create(ffi.new("gpunetio_proxy_queue*", fields | {"rings": constants, "depth": depth}))
    if not relay:
        raise Unavailable("There is no memory for another queue on the proxy thread.")
    undo.callback(_destroy, thread, relay)
    functions = (ffi.addressof(lib, f"gpunetio_proxy_{name}") for name in ("post", "poll"))
    context, post, poll = (int(ffi.cast("uintptr_t", pointer)) for pointer in (relay, *functions))
    undo.callback(Drain(thread, request, doorbell, context=context, post=post, poll=poll).close)
    return relay


def _destroy(thread: HostThread, relay: Any) -> None:
    with thread.paused():  # it may have a job on the loopback, which other queues share
        lib.gpunetio_proxy_destroy(relay)

"""Puts a queue's failure word (see gpunetio/core/abi.h) into words."""

from collections.abc import Callable, Sequence

from gpunetio._errors import QueueStatus
from gpunetio._native import ffi, lib

# {0}, {1} and {2} are the details that the kernel left.
_CAUSES = {
    "ABORTED": "it was aborted, by abort(), reset() or Ctrl-C",
    "CLOSED": "it or its device was closed",
    "UNCONNECTED": "it is not connected. Call connect() with the peer's address before posting",
    "LOCAL_RANGE": "{1} bytes at offset {0} are out of range of the local buffer, which has {2}",
    "REMOTE_RANGE": "{1} bytes at offset {0} are out of range of the remote buffer, which has {2}",
    "SIGNAL_RANGE": "signal {0} is out of range: there are {1}",
    "FOREIGN_HANDLE": "it was given another device's handle, or an empty one. Use buffers, signals and files, and "
    "attach descriptors, on the queue's own device",
    "WRONG_PEER": "the remote memory is not on the device that the queue is connected to. Use that peer's queue",
    "NO_ROUTE": "the remote memory was not registered for this queue's backend, or is out of its reach",
    "MISALIGNED": "the atomic's word, at offset {0}, is not aligned to 8 bytes",
    "TOO_LONG": "a send of {0} bytes is over the limit of {1}. Split it, or use put",
    "UNSUPPORTED": "the backend does not support that call. Ask for its capability with require=",
    "UNKNOWN_BACKEND": "the kernel was compiled without this queue's backend, or for handles of version {0}, where "
    f"this program's are version {lib.GPUNETIO_ABI_VERSION}. Compile it again with this device",
    "STALE_RECEIPT": "a receipt was waited for again after its slot, one of {0}, was reused. Keep the first result",
    "FRAME_SIZE": "a frame of {0} bytes cannot be sent: this sender takes 14 to {1}. Each starts with its Ethernet "
    "header; for longer ones, raise mtu=",
    "EXCLUSIVE": "it was used while another call had it in exclusively(). There, post through the body's own argument; "
    "give other threads another queue",
    "TURN_TAKEN": "turn {0} was used before. Turns count all of a sender's frames from 0, until it is reset",
    "OVERLAP": "the source and the target overlap: they are {1} bytes apart, and the copy has {0}. Go through another "
    "buffer",
    "FILE_RANGE": "{1} bytes at offset {0} are out of range of any file",
    "NOT_READABLE": "the file was opened only for writing. Open it with mode 'r', 'r+' or 'w+'",
    "NOT_WRITABLE": "the file was opened read-only. Open it with mode 'r+', which keeps its contents",
    "PEER_SILENT": "the peer gives no sign of life. Its process may be stopped, or its host or link down",
    "PEER_LOST": "its team gave the peer up. It has aborted, closed its team or given this rank up; another queue to "
    "it failed; or shrink() or rejoin() left it out",
}

_CALLS = {
    "NONE": "",
    "NOW": " while reading its clock",
    "WAIT_RECEIPT": " in the wait for a receive",
    "WAIT_ROOM": " while waiting for room in its full ring",
    "WAIT_RECEIVE_ROOM": " while waiting for room among its receives",
}

_AFTER_DEADLINE = {
    "WAIT_SIGNAL": "Check that the peer's kernel is running, on a stream of its own, and sends enough signals",
    "WAIT_RECEIPT": "Check that the peer's kernel is running, on a stream of its own, and sends",
    "WAIT_RECEIVE_ROOM": "A receive keeps its slot until its receipt is waited for: wait for each, or raise depth=",
}


_FAULTS = {
    "DEADLINE": "late",
    "PEER_SILENT": "lost",
    "PEER_LOST": "lost",
    "BACKEND": "backend",
    "ABORTED": "aborted",
    "CLOSED": "aborted",
}


def cause_of(failure: int) -> int:
    return failure & 0xFF


def explain(
    failure: int, details: Sequence[int], timeout: float, describe: Callable[[int], str], after_deadline: str
) -> tuple[QueueStatus, str]:
    """The status, and the part of a sentence that follows "the queue failed"."""
    cause = _name("cause", cause_of(failure))
    call = _name("call", failure >> 8 & 0xFF)
    where = _CALLS.get(call, f" in {call.lower()}")
    if cause == "DEADLINE":
        advice = _AFTER_DEADLINE.get(call, after_deadline)
        return "timeout", f"{where}: it timed out, after the deadline of {timeout:g} s. {advice}; or raise the timeout"
    if cause == "BACKEND":
        return "error", f": {describe(failure >> 32)}"  # the call that noticed is seldom the one at fault
    words = _CAUSES.get(cause, f"its report was overwritten ({failure:#x}). Look for a stray store in the kernel")
    return "aborted" if cause in ("ABORTED", "CLOSED") else "error", f"{where}: {words.format(*details)}"


def _name(enum: str, value: int) -> str:
    name: str = ffi.string(ffi.cast(f"enum gpunetio_{enum}", value))
    return name.removeprefix(f"GPUNETIO_{enum.upper()}_")


def call_name(call_and_more: int) -> str:
    """Of the gpunetio_call in its lowest byte."""
    return _name("call", call_and_more & 0xFF).lower()


def fault_of(failure: int) -> str:
    """As a dump has it."""
    return _FAULTS.get(_name("cause", cause_of(failure)), "own")

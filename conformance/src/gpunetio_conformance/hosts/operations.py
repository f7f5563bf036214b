"""All that a test may ask of the other host, and the limits. Each request gets one `Reply`.

A packet is JSON, a zero byte, and data. A handle is a number that the agent gave to something that it made.
"""

from typing import Annotated, Literal

from pydantic import Field

from gpunetio.backend import Wire
from gpunetio_conformance.ranks import orders, store

MAX_PACKET = 32 << 20
CHUNK = 4 << 20  # of memory, in one packet
MAX_BUFFER = 5 << 30  # past 4 GiB, for offsets of 33 bits
MAX_MEMORY = 12 << 30  # held at once
MAX_HANDLES = 4096
MAX_DEVICES = 64
MAX_TEXT = 16_000

Handle = Annotated[int, Field(ge=1, lt=2**63)]
Size = Annotated[int, Field(ge=0, le=MAX_BUFFER)]
Word = Annotated[int, Field(ge=0, lt=2**64)]
Seconds = Annotated[float, Field(ge=0, le=3600)]
Text = Annotated[str, Field(max_length=MAX_TEXT)]
Memory = Literal["auto", "gpu", "host"]
Access = Literal["write", "read", "none"]


class Describe(Wire):
    """The data of the reply is the `Facts` of this end."""

    op: Literal["describe"] = "describe"


class Open(Wire):
    """A device, on the backend that the agent's own command line and config choose."""

    op: Literal["open"] = "open"
    timeout: Seconds
    seed: Word | None


class NewQueue(Wire):
    op: Literal["queue"] = "queue"
    device: Handle
    depth: Word | None
    first_index: Word


class Alloc(Wire):
    op: Literal["alloc"] = "alloc"
    device: Handle
    nbytes: Size
    memory: Memory
    access: Access


class NewSignals(Wire):
    op: Literal["signals"] = "signals"
    device: Handle
    count: Annotated[int, Field(ge=1, le=1 << 16)]
    memory: Memory


class NewArray(Wire):
    """Zeroed host memory that no device knows."""

    op: Literal["array"] = "array"
    nbytes: Size


class Register(Wire):
    op: Literal["register"] = "register"
    device: Handle
    array: Handle
    access: Access


class Read(Wire):
    """A chunk of a buffer, an array, signals or a script's answers. No data means that it is all zeros."""

    op: Literal["read"] = "read"
    handle: Handle
    offset: Size


class Write(Wire):
    """A chunk of a buffer or an array. A buffer's come in order, and take effect with the last."""

    op: Literal["write"] = "write"
    handle: Handle
    offset: Size


class WaitSignal(Wire):
    op: Literal["wait_signal"] = "wait_signal"
    handle: Handle
    index: Word
    at_least: Word
    timeout: Seconds


class Launch(Wire):
    """The agent's own kernels/script.cu. The data is the rows of steps.py, in little-endian words."""

    op: Literal["launch"] = "launch"
    device: Handle
    queues: Annotated[list[Handle | None], Field(min_length=1, max_length=256)]
    memory: Handle
    peer_memory: Handle
    signals: Handle
    peer_signals: Handle
    blocks: Annotated[int, Field(ge=1, le=256)]
    threads: Annotated[int, Field(ge=1, le=1024)]


class Wait(Wire):
    op: Literal["wait"] = "wait"
    handle: Handle
    timeout: Seconds | None


Plain = Literal[
    "attach",  # a device; the data is a descriptor
    "abort",
    "address",  # a queue
    "connect",  # the data is an address
    "reset",
    "check",  # replies with the error that it keeps
    "descriptor",  # a buffer or signals
    "view",  # a buffer, as an array that outlives it
    "done",  # a script
    "marked",
    "release",
    "close",
]


class On(Wire):
    """An operation that needs only a handle."""

    op: Plain
    handle: Handle


class Forget(Wire):
    op: Literal["forget"] = "forget"
    handles: Annotated[list[Handle], Field(max_length=MAX_HANDLES)]


class NewRanks(Wire):
    """The agent's part of a team, on its own backend. It serves one team at a time."""

    op: Literal["ranks"] = "ranks"
    plan: orders.Plan


class Start(Wire):
    """The data is the order's."""

    op: Literal["start"] = "start"
    rank: orders.RankNumber
    order: orders.AnyOrder


class Collect(Wire):
    """The reply has no answer if the rank's oldest order takes longer."""

    op: Literal["collect"] = "collect"
    rank: orders.RankNumber
    seconds: Seconds


class Strike(Wire):
    """Signals a rank's process, which the agent itself started."""

    op: Literal["strike"] = "strike"
    rank: orders.RankNumber
    blow: Literal["kill", "stop", "resume"]


class UseStore(Wire):
    """The data of the reply is a `store.Found`."""

    op: Literal["store"] = "store"
    access: store.Access


class Clear(Wire):
    """Closes everything. It ends each test."""

    op: Literal["clear"] = "clear"


Making = Open | NewQueue | Alloc | NewSignals | NewArray | Register | Launch
OnRanks = NewRanks | Start | Collect | Strike | UseStore
Operation = Describe | Making | OnRanks | Read | Write | WaitSignal | Wait | On | Forget | Clear


class Request(Wire):
    request: Annotated[Operation, Field(discriminator="op")]


class Traits(Wire):
    """What tests need of a `DeviceInfo`."""

    backend: Text
    driver: Text
    executor: Text
    capabilities: Annotated[list[Text], Field(max_length=256)]
    limits: Annotated[dict[Text, int], Field(max_length=256)]


class Raised(Wire):
    """`kind` names one of gpunetio's errors. Or it is "unable", which skips the test, or "broken", which fails it."""

    kind: Text
    message: Text
    status: Literal["timeout", "aborted", "error"] = "error"
    queue: Handle | None = None


class Reply(Wire):
    handle: int = 0
    number: Word = 0
    text: Text = ""
    traits: Traits | None = None
    answer: orders.Answer | None = None
    error: Raised | None = None


def pack(message: Wire, data: bytes = b"") -> bytes:
    return b"\0".join((message.model_dump_json().encode(), data))


def unpack(packet: bytes) -> tuple[bytes, bytes]:
    text, _, data = packet.partition(b"\0")
    return text, data


def refusal(kind: str, message: str) -> bytes:
    return pack(Reply(error=Raised(kind=kind, message=message[-MAX_TEXT:])))

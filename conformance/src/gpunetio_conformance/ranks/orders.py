"""All that a test may ask of a rank, and the limits. Each order gets one `Answer`.

Tests give tensors and subteams their numbers. Team 0 is the whole team."""

from typing import Annotated, Literal

from pydantic import Field

from gpunetio.backend import Wire

MAX_RANKS = 8
MAX_TENSOR = 30 << 20  # bytes, so that one fits a packet
MAX_MEMORY = 256 << 20  # that a rank holds at once
MAX_TENSORS = 256
MAX_PENDING = 24  # a rank's orders, or its launches, that nobody has collected
MAX_THREADS = 256
MAX_TEXT = 4000
STREAMS = 2

Number = Annotated[int, Field(ge=0, lt=2**31)]
AnyInt = Annotated[int, Field(ge=-(2**31), lt=2**31)]  # tests also pass what a team must refuse
RankNumber = Annotated[int, Field(ge=0, lt=MAX_RANKS)]
Ranks = Annotated[list[RankNumber], Field(max_length=MAX_RANKS)]
TeamNumber = Annotated[int, Field(ge=0, lt=16)]
Text = Annotated[str, Field(max_length=MAX_TEXT)]
Word = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,19}$")]
Counts = Annotated[list[AnyInt], Field(max_length=MAX_RANKS)]
Transfers = Annotated[list[tuple[Number, AnyInt, AnyInt]], Field(max_length=64)]  # tensor, rank and tag

# From team.alloc, team.register, dev.alloc, dev.xp and NumPy. The last two are NumPy arrays that a team must refuse.
Memory = Literal["shared", "registered", "buffer", "array", "numpy", "strided", "read_only"]
CallName = Literal[
    "all_reduce",
    "reduce_scatter",
    "all_gather",
    "broadcast",
    "all_to_all",
    "send",
    "recv",
    "exchange",
    "barrier",
    "put",
]
Form = Literal["python", "pointers", "shared", "halves"]  # the others are kernels. "halves" is arrive() and wait()


class Plan(Wire):
    """A team, and one host's part of it."""

    size: Annotated[int, Field(ge=1, le=MAX_RANKS)]
    groups: Annotated[list[Ranks], Field(max_length=MAX_RANKS)]  # for p2p=, which is False without any
    sum_order: Literal["rank", "host"]
    timeout: Annotated[float, Field(gt=0, le=3600)]
    here: Ranks
    apart: Ranks  # those that have a process of their own


class Join(Wire):
    order: Literal["join"] = "join"


class Compile(Wire):
    """The rank's own kernels.cu."""

    order: Literal["compile"] = "compile"


class Make(Wire):
    """The data fills all of `shape`. Calls get only `rows` of it, so the rest shows stray writes."""

    order: Literal["make"] = "make"
    team: TeamNumber
    tensor: Number
    memory: Memory
    dtype: Word
    shape: Annotated[list[Number], Field(min_length=1, max_length=4)]
    rows: tuple[Number, Number]
    skew: Annotated[int, Field(ge=0, lt=16)] = 0  # bytes by which a plain array is off its alignment


class Read(Wire):
    order: Literal["read"] = "read"
    tensor: Number


class Drop(Wire):
    order: Literal["drop"] = "drop"
    tensors: Annotated[list[Number], Field(max_length=MAX_TENSORS)]


class Call(Wire):
    """Starts a launch. What the call raises is kept for `Finish`."""

    order: Literal["call"] = "call"
    team: TeamNumber
    name: CallName
    form: Form = "python"
    x: Number | None = None
    out: Number | None = None
    op: Word = "sum"
    rank: AnyInt = 0  # the root, or the peer
    tag: AnyInt = 0
    counts: tuple[Number, Number] | None = None  # the tensors of an all-to-all's, sent and received
    listed_counts: tuple[Counts, Counts] | None = None  # the same as lists, in their place
    sends: Transfers = []  # noqa: RUF012 - pydantic copies it
    recvs: Transfers = []  # noqa: RUF012
    stream: Annotated[int, Field(ge=0, lt=STREAMS)] | None = None
    threads: Annotated[int, Field(ge=1, le=MAX_THREADS)] = 32
    timeout_ms: Number = 0  # a kernel's explicit Timeout, if any


class Finish(Wire):
    """Waits for the oldest launch. The numbers are the different statuses that a kernel's threads got."""

    order: Literal["finish"] = "finish"


class Describe(Wire):
    """The data of the answer is a `Description`."""

    order: Literal["describe"] = "describe"
    team: TeamNumber


class Subteam(Wire):
    order: Literal["subteam"] = "subteam"
    team: TeamNumber
    new: TeamNumber
    ranks: Ranks


class Split(Wire):
    """The numbers are empty if it gave None."""

    order: Literal["split"] = "split"
    team: TeamNumber
    new: TeamNumber
    color: AnyInt | None
    key: AnyInt | None


class Shrink(Wire):
    order: Literal["shrink"] = "shrink"
    team: TeamNumber
    minority: bool = False


class Lag(Wire):
    """Delays each post to that rank, if the driver can inject faults."""

    order: Literal["lag"] = "lag"
    rank: RankNumber
    seconds: Annotated[float, Field(ge=0, le=1)]


class Plain(Wire):
    order: Literal["check", "close", "abort", "withdraw"]
    team: TeamNumber


Order = Join | Compile | Make | Read | Drop | Call | Finish | Describe | Subteam | Split | Shrink | Lag | Plain
AnyOrder = Annotated[Order, Field(discriminator="order")]


class Description(Wire):
    rank: int
    size: int
    dead: Ranks
    backend: Text  # the device's own
    routes: dict[int, Text]  # the backend of the queue to each living rank


class Raised(Wire):
    kind: Text  # the class's name
    message: Text
    status: Text = ""
    ranks: Annotated[list[int], Field(max_length=MAX_RANKS)] = []  # noqa: RUF012
    by_the_call: bool = False  # and not by its launch's wait()


class Answer(Wire):
    numbers: Annotated[list[int], Field(max_length=MAX_THREADS)] = []  # noqa: RUF012
    error: Raised | None = None


Answered = tuple[Answer, bytes]


class Refused(Exception):
    """No test of the suite asks for this."""

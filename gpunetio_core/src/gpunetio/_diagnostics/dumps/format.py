"""A dump, as JSON. docs/hangs.md describes it."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

VERSION = 1

Seconds = Annotated[float, Field(ge=0, le=1e11)]
Fault = Literal["late", "lost", "missed", "differs", "refused", "backend", "aborted", "own"]


class Part(BaseModel):
    """A later release may add fields."""

    model_config = ConfigDict(defer_build=True)


class Envelope(Part):
    gpunetio: Literal["dump"]  # first, so that a cut-off one is still recognised
    version: int


class Call(Part):
    """One that is waiting, or has failed."""

    kernel: str | None = None
    kind: str  # as in gpunetio_call
    what: str
    where: str = ""
    seconds: Seconds = 0
    number: int | None = None
    team: str = ""
    ranks: list[NonNegativeInt] = []  # of that team
    peer: str = ""  # a device, if there is no team


class Failed(Part):
    time: Seconds
    fault: Fault
    message: str
    call: Call | None = None


class EarlierWait(Part):
    """A long one that has ended."""

    call: Call
    until: Seconds  # when it was first seen to have ended


class Collective(Part):
    number: int
    what: str  # all that the ranks must agree on, but for `shape`
    shape: int = 0  # a hash of the shape, type and tag; 0 agrees with any
    barriers: int = 0  # arrived at before it
    line: int = 0
    is_refused: bool = False
    seconds_before_last: float = 0


class Peers(Part):
    """`team.stats()`, in columns by rank."""

    posts: list[int]
    bytes: list[int]
    waited: list[Seconds]
    errors: list[int]


class Team(Part):
    id: str  # the same on each member, until the members change
    name: str
    rank: NonNegativeInt
    ranks: list[int]  # each one's number in the whole job
    left_out: list[int] = []
    seconds: Seconds  # since it was made
    waited: Seconds = 0
    barriers: int | None = None  # None if the GPU could not be read
    collectives: list[Collective] = []
    peers: Peers | None = None

    @model_validator(mode="after")
    def _has_its_ranks(self) -> Self:
        if self.rank >= len(self.ranks) or (self.peers and len(self.peers.waited) != len(self.ranks)):
            raise ValueError("its ranks do not add up")
        return self


class Queue(Part):
    name: str
    peer: str
    posts: int = 0
    bytes: int = 0
    waited: Seconds = 0
    errors: int = 0


class Launch(Part):
    kernel: str
    seconds_ago: float


class Dump(Envelope):
    release: str
    device: str
    owner: str  # the same for all devices of one rank
    rank: int | None = None
    host: str
    process: int
    driver: str
    hardware: str
    time: Seconds
    reason: Literal["failure", "standstill", "moving", "closing", "asked"]
    waits: list[Call] = []
    earlier_waits: list[EarlierWait] = []
    patience: Seconds = 0  # the length of a standstill, and of the shortest of those
    failures: list[Failed] = []
    running: list[str] = []  # kernels that have not ended
    launches: list[Launch] = []
    stack: list[str] = []  # of the main thread, innermost last
    teams: list[Team] = []
    queues: list[Queue] = []  # those of no team

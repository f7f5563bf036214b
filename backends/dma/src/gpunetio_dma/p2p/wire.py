"""The `p2p` protocol's fields in addresses and descriptors."""

from pydantic import Field

from gpunetio.backend import Wire
from gpunetio_dma import board

_NAME = r"^[0-9a-f]{16}$"


class Shared(Wire):
    """Some memory. Its own process finds it by `name`; others need `file` and `inode`, or `ipc` and `offset`."""

    name: str = Field(pattern=_NAME)
    nbytes: int = Field(ge=0, lt=2**63)
    file: int | None = Field(default=None, ge=0, lt=2**31)  # the owner's descriptor of a memfd
    inode: int = Field(default=0, ge=0, lt=2**64)
    ipc: str | None = Field(default=None, pattern=r"^[0-9a-f]{128}$")  # a CUDA IPC handle
    offset: int = Field(default=0, ge=0, lt=2**63)


class Owner(Wire):
    host: str = Field(pattern=_NAME)  # the same for processes that can see each other
    process: str = Field(pattern=_NAME)
    pid: int = Field(ge=1, lt=2**31)
    gpu: str | None = Field(pattern=r"^[0-9a-f:.]{12,16}$")  # its PCI address
    board: Shared


class Address(Wire):
    """Names a word of the owner's board."""

    owner: Owner
    slot: int = Field(ge=0, lt=board.WORDS)
    generation: int = Field(ge=1, le=board.LAST_GENERATION)


class Descriptor(Address):
    memory: Shared

"""The `p2p` protocol's fields in addresses and descriptors."""

from pydantic import Field

from gpunetio.backend import KeyTable, Wire

_NAME = r"^[0-9a-f]{16}$"


class File(Wire):
    """A descriptor of the owner's, which peers find under /proc."""

    number: int = Field(ge=0, lt=2**31)
    inode: int = Field(ge=0, lt=2**64)


class Arena(Wire):
    """A memfd of host memory."""

    number: int = Field(ge=0, lt=2**42)  # for leases
    nbytes: int = Field(ge=1, lt=2**63)
    file: File


class Slab(Wire):
    """A CUDA VMM allocation, whose descriptor the owner sends on request."""

    name: str = Field(max_length=128)
    nbytes: int = Field(ge=1, lt=2**63)
    socket: File | None


class Shared(Wire):
    """Some memory. Its own process finds it by `name`, and others at `offset` in its `arena`, `slab` or `ipc`."""

    name: str = Field(pattern=_NAME)
    number: int = Field(ge=0, lt=2**42)  # for leases
    nbytes: int = Field(ge=0, lt=2**63)
    offset: int = Field(default=0, ge=0, lt=2**63)
    arena: Arena | None = None
    slab: Slab | None = None
    ipc: str | None = Field(default=None, pattern=r"^[0-9a-f]{128}$")  # a legacy CUDA IPC handle


class Owner(Wire):
    host: str = Field(pattern=_NAME)  # the same for processes that can see each other
    process: str = Field(pattern=_NAME)
    pid: int = Field(ge=1, lt=2**31)
    gpu: str | None = Field(pattern=r"^[0-9a-f:.]{12,16}$")  # its PCI address
    leases: File
    key_table: Shared


class Pool(Wire):
    """Room in a device's own memory for mirrors of its peers' key tables."""

    memory: Shared
    directory: File
    always: bool  # also for peers on its own GPU


class Key(Wire):
    """Names a key in the owner's table."""

    owner: Owner
    slot: int = Field(ge=0, lt=KeyTable.SLOTS)
    generation: int = Field(ge=1, le=KeyTable.LAST_GENERATION)


class Address(Key):
    pool: Pool | None = None


class Descriptor(Key):
    memory: Shared

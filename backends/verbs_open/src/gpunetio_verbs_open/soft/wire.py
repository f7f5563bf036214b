"""The `soft` protocol's fields in addresses and descriptors."""

from pydantic import Field

from gpunetio.backend import Wire


class Address(Wire):
    version: int = Field(ge=1)  # of the packets between processes
    nic: str = Field(pattern=r"^[0-9a-f]{16}$")
    number: int = Field(ge=0, lt=2**24)


class Descriptor(Wire):
    address: int = Field(ge=0, lt=2**64)
    key: int = Field(ge=0, lt=2**32)

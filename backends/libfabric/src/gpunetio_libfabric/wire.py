"""The `libfabric` protocol's fields in addresses and descriptors."""

from pydantic import Field

from gpunetio.backend import Wire


class Address(Wire):
    version: int = Field(ge=1)  # of the messages between host threads
    provider: str = Field(pattern=r"^[\w;]{1,64}$")
    loopback: str = Field(pattern=r"^[0-9a-f]{0,16}$")  # names the only network stack that can reach it, if any
    name: str = Field(pattern=r"^([0-9a-f]{2}){1,256}$")  # from fi_getname
    token: int = Field(ge=1, lt=2**64)  # random, and new after each reset


class Descriptor(Wire):
    region: int = Field(ge=1, lt=2**64)

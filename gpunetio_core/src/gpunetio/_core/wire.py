"""Addresses and descriptors: small JSON documents that peers exchange. docs/rc.md has the format."""

import json
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError, model_validator

from gpunetio._errors import WireError
from gpunetio.backend._rdma import Wire

VERSION = 1
VIEWS_VERSION = 2  # only a view's descriptor has it: a reader that ignored its `part` would write elsewhere
MAX_BYTES = 16384
MAX_LINK_BYTES = 8 << 20  # a link's address has a descriptor for each array

Model = TypeVar("Model", bound=BaseModel)


class Envelope(Wire):
    gpunetio: str  # what it is; first, so that a cut-off one is still recognised
    version: int = Field(ge=1)


class FromDevice(Envelope):
    device: str = Field(pattern=r"^[0-9a-f]{16}$")


class Address(FromDevice):
    gpunetio: Literal["address"]
    protocol: str = Field(pattern=r"^[\w.-]{1,64}$")
    queue: dict[str, Any]


class Descriptor(FromDevice):
    gpunetio: Literal["buffer", "signals"]
    nbytes: int = Field(ge=0, lt=2**63)
    routes: dict[str, dict[str, Any]]  # by protocol
    part: tuple[NonNegativeInt, NonNegativeInt] | None = None  # a view's offset and size, within those bytes

    @model_validator(mode="after")
    def _holds_its_part(self) -> Self:
        if self.part and sum(self.part) > self.nbytes:
            raise ValueError("its part lies outside its memory")
        return self


class ChannelAddress(Envelope):
    gpunetio: Literal["channel"]
    max_message: int
    depth: int
    messages: str  # queues' addresses
    receipts: str
    slots: str  # descriptors
    counters: str
    heartbeat: str


class LinkArray(Wire):
    name: str
    descriptor: str
    pages: NonNegativeInt
    page_bytes: NonNegativeInt
    stride: NonNegativeInt
    dtype: str


class LinkAddress(Envelope):
    gpunetio: Literal["link"]
    checksum: int  # CRC-32 of the address with 0 here: a changed size or stride would move the wrong bytes
    nearby: str | None  # queues' addresses
    network: tuple[str, str] | None  # for pages, and for heartbeats
    heartbeat: str  # descriptors
    status: str
    inbox: str
    arrived: str
    lease: str
    arrays: tuple[LinkArray, ...]


# Any other is a descriptor.
_KINDS: dict[str, type[BaseModel]] = {"address": Address, "channel": ChannelAddress, "link": LinkAddress}
_TAKERS: dict[type[BaseModel], str] = {
    Address: "an address, which goes to queue.connect",
    ChannelAddress: "a channel's address, which goes to channel.connect",
    LinkAddress: "a link's address, which goes to link.connect",
    Descriptor: "a descriptor, which goes to dev.attach",
}


def encode(document: Envelope) -> bytes:
    return document.model_dump_json(exclude={"part"} if getattr(document, "part", None) is None else None).encode()


def decode(data: object, model: type[Model]) -> Model:
    what = "descriptor" if model is Descriptor else "address"
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"The {what} must be bytes, from the peer's .{what}, not {type(data).__name__}.")
    if (size := memoryview(data).nbytes) > (limit := MAX_LINK_BYTES if model is LinkAddress else MAX_BYTES):
        raise WireError(f"The {what} is oversized: {size} bytes, where the limit is {limit}. Send .{what} alone.")
    text = bytes(data)
    try:
        envelope = Envelope.model_validate_json(text)
    except ValidationError as invalid:
        raise WireError(_why_unreadable(text, what, invalid)) from None
    if envelope.version > (newest := VIEWS_VERSION if model is Descriptor else VERSION):
        raise WireError(
            f"The {what} is newer than this program: it has format version {envelope.version}, and this gpunetio "
            f"reads up to version {newest}. Upgrade gpunetio here."
        )
    given = _KINDS.get(envelope.gpunetio, Descriptor)
    if given is not model:
        raise WireError(f"Expected the peer's .{what}, but this is {_TAKERS[given]}.")
    return _validate(model, text, what)


def decode_fields(fields: dict[str, Any], model: type[Model], what: str) -> Model:
    """A protocol's own part."""
    return _validate(model, json.dumps(fields).encode(), what)


def _validate(model: type[Model], text: bytes, what: str) -> Model:
    try:
        return model.model_validate_json(text)
    except ValidationError as invalid:
        first = invalid.errors()[0]
    field = ".".join(map(str, first["loc"]))
    raise WireError(f"The {what} is damaged: field {field!r}: {first['msg']}. Send the peer's .{what} unchanged.")


def _why_unreadable(text: bytes, what: str, invalid: ValidationError) -> str:
    opening = b'{"gpunetio"'
    if text[: len(opening)] != opening[: len(text)]:
        return f"These bytes are foreign: they are not a gpunetio {what}. Send the peer's .{what} unchanged."
    problem = invalid.errors()[0]["msg"]
    if "EOF" in problem:
        return f"The {what} is truncated: it ends after {len(text)} bytes. Send its length first, and read all of it."
    if "trailing characters" in problem:
        return f"The {what} is oversized: other bytes follow its end. Send its length first, and read only that much."
    return f"The {what} is damaged: {problem}. Send the peer's .{what} unchanged."

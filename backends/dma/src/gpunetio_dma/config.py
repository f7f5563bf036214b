"""[backends.dma]."""

from typing import Literal

from pydantic import Field

from gpunetio.backend import Section

MIB = 1 << 20

Files = Literal["auto", "cufile", "pinned"]
MirrorKeys = Literal["auto", "always", "never"]


class Config(Section):
    files: Files = "auto"
    mirror_keys: MirrorKeys = "auto"  # p2p's; by default, those of peers on other GPUs
    staging_bytes: int = Field(default=32 * MIB, ge=MIB, le=4096 * MIB)  # pinned, for all of a device's queues
    threads: int | None = Field(default=None, ge=1, le=256)  # that read and write; by default, to suit the cores

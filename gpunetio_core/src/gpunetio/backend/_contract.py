"""A backend, and what it says before anything is opened."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from gpunetio._config import Section
from gpunetio.backend._topology import NicLink

if TYPE_CHECKING:
    from gpunetio._runtime.executor import Executor
    from gpunetio.backend._device import BaseDevice

CONTRACT = 1
"""The version of the contract that this release serves."""


class Tier(enum.StrEnum):
    """Best first."""

    DIRECT = "direct"  #: kernels post to the NIC
    PROXY = "proxy"  #: a host thread posts to a network
    HOST_ONLY = "host_only"  #: reaches just this host


@dataclass(frozen=True)
class Candidate:
    """One driver on one port. With a `reason`, it cannot be used."""

    driver: str  #: the driver's name
    tier: Tier  #: who drives the network
    _: KW_ONLY
    capabilities: frozenset[str] = frozenset()  #: as `require` names them
    nic: str | None = None  #: the port's name
    distance: int = 0  #: to the GPU; less is nearer
    link: NicLink | None = None  #: the core then sets `distance`, ranks by speed too, and spreads GPUs over equal NICs
    untried: bool = False  #: only opening it shows whether it works, and adds its device's `capabilities`
    reason: str = ""  #: why it cannot be used
    remedy: str = ""  #: what the user can do about that
    hardware_present: bool = False  #: an automatic choice that passes it over then warns
    software: bool = False  #: it reaches other hosts with no NIC behind it, so `conformance --strict` fails it
    backend: str = ""  #: the core fills this in
    data: Any = field(default=None, compare=False, repr=False)  #: from the backend's probe to its open

    @property
    def available(self) -> bool:
        """Whether it has no `reason` against it."""
        return not self.reason

    @property
    def label(self) -> str:
        """Its backend, driver and NIC, for messages."""
        return "/".join(filter(None, (self.backend, self.driver))) + (f" on {self.nic}" if self.nic else "")

    def unavailable(self, reason: str, remedy: str = "") -> Candidate:
        """A copy that cannot be used, for this reason."""
        return replace(self, reason=reason, remedy=remedy)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What `probe` and `open` are asked for."""

    family: str  #: "rdma", "eth" or "dma"
    executor: Executor  #: where kernels run
    config: Any  #: an instance of the backend's config_model
    nic: str | None  #: as the user named it
    source: str | None = None  #: eth: a file, a URL or an interface. With no sink either, probe lists every driver
    sink: str | None = None  #: eth: the file that senders write
    configs: Mapping[str, Any] = field(default_factory=dict)  #: by backend; every table that the user wrote is here


@dataclass(frozen=True)
class DeviceCode:
    """A backend's device code for one family."""

    header: str  #: as a kernel would include it
    type: str  #: the struct in it that keeps the family's contract, fully qualified
    include_dirs: tuple[Path, ...]  #: where the header and those that it includes are


@dataclass(frozen=True)
class Finding:
    """One line of `gpunetio doctor`."""

    check: str  #: the check's name
    level: Literal["ok", "warning", "failure"]  #: a failure makes `doctor` exit with 1
    detail: str  #: what was found
    remedy: str = ""  #: what the user can do about it


class Backend(ABC):
    """Named by an entry point in the group `gpunetio.backends`, and made with no arguments."""

    name: ClassVar[str]  #: the entry point's name, in `[a-z0-9_]`
    contract: ClassVar[int]  #: the version that it was written for; write the number, not CONTRACT
    families: ClassVar[Mapping[str, DeviceCode]]  #: its device code for each family that it serves
    priority: ClassVar[int] = 0  #: within a tier, higher goes first
    config_model: ClassVar[type[Section]] = Section  #: the model of its table, `[backends.NAME]`
    own_capabilities: ClassVar[tuple[str, ...]] = ()  #: beyond its families', for `require` to accept

    @abstractmethod
    def probe(self, request: Request) -> Iterable[Candidate]:
        """Every driver and port, usable or not. Leaves nothing open. Where a trial is costly, yield them `untried`."""

    @abstractmethod
    def open(self, candidate: Candidate, request: Request) -> BaseDevice:
        """The family's own kind of device. Raises Unavailable, having freed everything, if it does not work: the
        first sentence gives the cause, and the rest the remedy."""

    def named_driver(self, config: Any) -> str | None:
        """The driver that the user's config insists on, if any. No other backend may then stand in."""
        driver = getattr(config, "driver", "auto")
        return None if driver == "auto" else driver

    def diagnose(self, request: Request) -> Iterable[Finding]:
        """Further checks for `gpunetio doctor`."""
        return ()

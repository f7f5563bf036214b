"""Where a NIC is and how fast its link is, by sysfs."""

import enum
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_HOST_BRIDGE = re.compile(r"pci[0-9a-f]{4,}:[0-9a-f]{2}")
_FUNCTION = re.compile(r"([0-9a-f]{4,}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


class PciPath(enum.IntEnum):
    """From a GPU to a NIC, best first, with the names that `nvidia-smi topo -m` gives."""

    SWITCH = enum.auto()  #: PIX
    SWITCHES = enum.auto()  #: PXB
    HOST_BRIDGE = enum.auto()  #: PHB
    SOCKET = enum.auto()  #: NODE
    CROSS_SOCKET = enum.auto()  #: SYS
    UNKNOWN = enum.auto()  #: sysfs does not say

    @property
    def words(self) -> str:
        """Completes "the GPU reaches the NIC ..."."""
        return _WORDS[self]

    @property
    def slow(self) -> bool:
        """Whether users are warned of it."""
        return self is PciPath.CROSS_SOCKET

    @classmethod
    def between(cls, near: tuple[Path, ...], far: tuple[Path, ...]) -> "PciPath":
        """Both are from `pci_lineage`."""
        if not near or not far:
            return cls.UNKNOWN
        if near[:2] == far[:2]:  # a root port has one link, so only a switch puts two devices below it
            return cls.SWITCH if near[:-2] == far[:-2] else cls.SWITCHES  # each has a downstream port of its own
        nodes = _number(near[-1] / "numa_node"), _number(far[-1] / "numa_node")  # -1, for unknown, is none
        if None not in nodes and nodes[0] != nodes[1]:
            package = _package(near[-1])  # firmware may split one socket into several nodes
            return cls.SOCKET if package and package == _package(far[-1]) else cls.CROSS_SOCKET
        if near[0] == far[0]:
            return cls.HOST_BRIDGE
        is_known = None not in nodes or len(list(_sysfs().glob("devices/system/node/node[0-9]*"))) == 1
        return cls.SOCKET if is_known else cls.UNKNOWN


_WORDS = {
    PciPath.SWITCH: "through one PCIe switch",
    PciPath.SWITCHES: "through several PCIe switches",
    PciPath.HOST_BRIDGE: "through one host bridge",
    PciPath.SOCKET: "through two host bridges of one socket",
    PciPath.CROSS_SOCKET: "across sockets",
    PciPath.UNKNOWN: "by an unknown path",
}


@dataclass(frozen=True)
class NicLink:
    """One port of a NIC, as `Candidate.link` takes it."""

    name: str  #: the port's
    lineage: tuple[Path, ...] = ()  #: the NIC's, from `pci_lineage`
    gbps: float = 0  #: its speed, or 0 if that is unknown
    is_infiniband: bool = False  #: of equally near and fast ports, these go first
    is_up: bool = True  #: no GPU counts on one that is down

    @classmethod
    def of(cls, name: str) -> Self:
        """`name` is an RDMA port such as "mlx5_0:1", an RDMA device for its first port, a network interface, or a
        Slingshot device. What sysfs does not tell is left unknown."""
        device, _, number = name.partition(":")
        if (rdma := _sysfs() / "class/infiniband" / device).exists():
            port = rdma / "ports" / (number or "1")
            # An EFA gives no link layer; "state" is as in "4: ACTIVE".
            is_infiniband, state = _text(port / "link_layer") == "InfiniBand", _text(port / "state")
            gbps = float(_number(port / "rate") or 0)
            return cls(name, pci_lineage(rdma / "device"), gbps, is_infiniband, not state or "ACTIVE" in state)
        if (interface := _sysfs() / "class/net" / name).exists():
            gbps, is_up = float(_number(interface / "speed") or 0) / 1000, _text(interface / "operstate") != "down"
            return cls(name, pci_lineage(interface / "device"), gbps, is_up=is_up)
        return cls(name, pci_lineage(_sysfs() / "class/cxi" / name / "device"))

    def path_from(self, gpu: str | None) -> PciPath:
        """`gpu` is an executor's `pci_address`."""
        return PciPath.between(pci_lineage(gpu), self.lineage)


def pci_lineage(device: str | Path | None) -> tuple[Path, ...]:
    """The sysfs folders of the host bridge, each bridge below it, and the device; or none. `device` is a PCI address,
    such as "0000:3b:00.0", or a link to its folder. That of a sub-function ends at its parent."""
    if not isinstance(device, Path):
        address = _FUNCTION.fullmatch((device or "").lower())  # CUDA writes capitals, and NVML a longer domain
        if not address:
            return ()
        device = _sysfs() / "bus/pci/devices" / f"{int(address[1], 16):04x}:{address[2]}"
    try:
        device = Path(os.path.realpath(device, strict=True))
    except (OSError, ValueError):
        return ()
    folders = [*reversed(device.parents), device]
    bridges = [folder for folder in folders if _HOST_BRIDGE.fullmatch(folder.name)]
    functions = [folder for folder in folders if _FUNCTION.fullmatch(folder.name)]
    return (bridges[0], *functions) if bridges and functions else ()


def gpu_addresses() -> list[str]:
    """Of all that NVIDIA's driver has. Neither CUDA_VISIBLE_DEVICES nor a container hides one from sysfs."""
    return [entry.name for entry in _sysfs().glob("bus/pci/drivers/nvidia/*") if _FUNCTION.fullmatch(entry.name)]


def _package(device: Path) -> str | None:
    cpu = _number(device / "local_cpulist")
    return cpu and _number(_sysfs() / f"devices/system/cpu/cpu{cpu}/topology/physical_package_id")


def _number(file: Path) -> str | None:
    number = re.match(r"[0-9]+(\.[0-9]+)?", _text(file))
    return number[0] if number else None


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def _sysfs() -> Path:
    return Path(os.environ.get("SYSFS_PATH", "/sys"))  # libibverbs honours the same variable

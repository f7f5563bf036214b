"""What Linux says about RDMA NICs, with no library loaded."""

import os
import re
from pathlib import Path


def rdma_devices() -> list[str]:
    return sorted(path.name for path in _root().glob("class/infiniband/*"))


def port_numbers(device: str) -> list[int]:
    return sorted(int(path.name) for path in (_root() / "class/infiniband" / device).glob("ports/[1-9]*"))


def is_mlx5(device: str) -> bool:
    """Whether its kernel driver is mlx5, whatever libraries are installed."""
    driver = _root() / "class/infiniband" / device / "device/driver"
    return device.startswith("mlx5") or driver.resolve().name.startswith("mlx5")


def is_software(device: str) -> bool:
    """Soft-RoCE and Soft-iWARP: Linux's own code, on top of the ordinary interface that is their `parent`."""
    folder = _root() / "class/infiniband" / device
    return (folder / "parent").exists() or folder.resolve().parent.parent.name == "virtual"


def port_is_down(device: str, number: int) -> bool:
    try:
        return "DOWN" in (_root() / f"class/infiniband/{device}/ports/{number}/state").read_text()
    except OSError:
        return False


def interfaces() -> dict[str, tuple[str, int]]:
    """The device and port number of each network interface that has one."""
    found = {}
    for path in sorted(_root().glob("class/infiniband/*/device/net/*")):
        # In switchdev mode the NIC also lists a stand-in for each virtual function, whose traffic is not the port's.
        if not re.search(r"[vs]f\d+$", _text(path / "phys_port_name")):
            found[path.name] = path.parents[2].name, int(_text(path / "dev_port") or 0) + 1
    return found


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _root() -> Path:
    return Path(os.environ.get("SYSFS_PATH", "/sys"))  # libibverbs honours the same variable

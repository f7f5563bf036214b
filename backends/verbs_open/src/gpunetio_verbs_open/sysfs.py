"""What Linux says about RDMA cards, with no library loaded."""

import os
from pathlib import Path


def rdma_devices() -> list[str]:
    return sorted(path.name for path in _root().glob("class/infiniband/*"))


def is_mlx5(device: str) -> bool:
    """Whether its kernel driver is mlx5, whatever libraries are installed."""
    driver = _root() / "class/infiniband" / device / "device/driver"
    return device.startswith("mlx5") or driver.resolve().name.startswith("mlx5")


def port_is_down(device: str, number: int) -> bool:
    try:
        return "DOWN" in (_root() / f"class/infiniband/{device}/ports/{number}/state").read_text()
    except OSError:
        return False


def _root() -> Path:
    return Path(os.environ.get("SYSFS_PATH", "/sys"))  # libibverbs honours the same variable

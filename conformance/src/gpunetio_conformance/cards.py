"""Tells a real NIC from software that plays one. What the driver says is not enough: a double fools it too."""

import os
from pathlib import Path

import gpunetio

SYSFS = Path("/sys")  # never SYSFS_PATH, which a double sets
PARAVIRTUAL_DRIVERS = ("vmw_pvrdma", "vmxnet3", "virtio-pci", "virtio_net")


def why_no_card(info: gpunetio.DeviceInfo) -> str:
    """Empty for a real NIC."""
    if info.tier == "host_only" or not info.nic:
        return f"{info.driver} uses no NIC"
    return f"{info.nic} is software" if info.software else why_no_function(info.nic)


def why_no_function(nic: str) -> str:
    """Empty only if Linux shows a PCI function behind the port, and nothing in this process may stand in for it."""
    name = nic.partition(":")[0]
    devices = [SYSFS / "class" / kind / name / "device" for kind in ("infiniband", "net")]
    if not (functions := [device for device in devices if (device / "subsystem").resolve().name == "pci"]):
        return f"Linux shows no PCI function behind {name}"
    if (driver := (functions[0] / "driver").resolve().name) in PARAVIRTUAL_DRIVERS:
        return f"{name} is a hypervisor's device, with the driver {driver}"
    for variable in "SYSFS_PATH", "LD_PRELOAD":
        if os.environ.get(variable, "").strip():
            return f"{variable} is set, so a double may stand in for {name}"
    return ""

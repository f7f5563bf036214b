"""Made-up machines: the files that Linux would show under /sys, /proc and /dev."""

import os

GPU = "0000:05:00.0"
# A host bridge, a root port, and a switch's upstream port.
SWITCH = "pci0000:00/0000:00:01.0/0000:01:00.0"
GPU_SLOT = f"{SWITCH}/0000:02:10.0/{GPU}"
BESIDE_THE_GPU = f"{SWITCH}/0000:02:08.0/0000:04:00.0"
OTHER_ROOT_PORT = "pci0000:00/0000:00:02.0/0000:17:00.0"
OTHER_HOST_BRIDGE = "pci0000:3a/0000:3a:00.0/0000:3b:00.0"
FAR_HOST_BRIDGE = "pci0000:d7/0000:d7:00.0/0000:d8:00.0"


def below_switch(port, function=0):
    """A slot on the GPU's own switch."""
    return f"{SWITCH}/0000:02:{port:02x}.0/0000:{0x40 + port:02x}:00.{function}"


def firmware_tool(folder, script, name="mlxconfig"):
    """Gives a PATH on which a shell script stands in for NVIDIA's tool."""
    Tree(folder).write(name, f"#!/bin/sh\n{script}").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def ordering_row(current, next_boot):
    """What that tool prints, as a command."""
    return f"echo '*        PCI_WR_ORDERING          per_mkey(0)     {current}     {next_boot}'"


class Tree:
    def __init__(self, root):
        self.root = root

    def write(self, name, content=""):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
        return file

    def link(self, name, target):
        link = self.root / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(self.root / target, link.parent))


class Sysfs(Tree):
    def pci(self, slot, node=0, **files):
        for name, content in {"numa_node": node, **files}.items():
            self.write(f"devices/{slot}/{name}", content)
        self.link(f"bus/pci/devices/{slot.rpartition('/')[2]}", f"devices/{slot}")

    def gpu(self, slot, node=0):
        self.pci(slot, node)
        self.link(f"bus/pci/drivers/nvidia/{slot.rpartition('/')[2]}", f"devices/{slot}")

    def nic(self, name, slot, node=0, **files):
        self.pci(slot, node, **files)
        self.link(f"class/infiniband/{name}/device", f"devices/{slot}")

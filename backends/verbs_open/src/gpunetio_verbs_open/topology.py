"""Where the ports of an RDMA device, such as "mlx5_0", are."""

from collections.abc import Iterator
from dataclasses import replace

from gpunetio.backend import Candidate, NicLink, pci_lineage
from gpunetio.backend import PciPath as Path
from gpunetio_verbs_open import sysfs

__all__ = ["Path", "gpu_lineage", "on_ports", "path"]

gpu_lineage = pci_lineage


def path(gpu: str | None, nic: str) -> Path:
    return NicLink.of(nic).path_from(gpu)


def on_ports(blank: Candidate, nic: str) -> Iterator[Candidate]:
    """An untried copy for each port, whose `data` is the device's name and the port's number."""
    for number in sysfs.port_numbers(nic) or [1]:  # opening it will say what is wrong
        name, software = f"{nic}:{number}", sysfs.is_software(nic)
        yield replace(blank, nic=name, link=NicLink.of(name), untried=True, software=software, data=(nic, number))

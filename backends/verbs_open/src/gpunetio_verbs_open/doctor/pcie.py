"""What lies between the GPU and a NIC. See "Supported Systems" in NVIDIA's GPUDirect RDMA guide."""

import re
import struct
from collections.abc import Sequence
from pathlib import Path

from gpunetio.backend import Finding, NicLink
from gpunetio_verbs_open import topology
from gpunetio_verbs_open.doctor import files

SMALL_BAR1 = 1 << 30  # GPUs have either 256 MiB or about as much as their memory

# From <linux/pci_regs.h>.
HEADER_BYTES = 64  # all that Linux shows of a device's configuration without CAP_SYS_ADMIN
EXTENDED_CAPABILITIES = 0x100
ACS = 0x0D
ACS_REDIRECTS = 0x04 | 0x08 | 0x20  # request redirect, completion redirect and egress control


def paths(gpu: str, nics: Sequence[str], nic: str) -> Finding:
    """`nic` is the one that would be used."""
    found = {name: topology.path(gpu, name) for name in nics}
    groups = {path: ", ".join(name for name in nics if found[name] is path) for path in sorted(found.values())}
    detail = f"The GPU at {gpu} reaches " + "; ".join(f"{names} {path.words}" for path, names in groups.items()) + "."
    if not found[nic].slow:
        return Finding("topology", "ok", detail)
    remedy = "Use a GPU and a NIC on one socket, by the settings gpu and rdma.nic; `nvidia-smi topo -m` shows pairs."
    return Finding("topology", "warning", f"{detail} Transfers through {nic} will be slow, and may fail.", remedy)


def bar1(gpu: str) -> Finding:
    """NVIDIA's BAR1 is the GPU's largest region, which Linux numbers 1 on some models and 2 on others."""
    lineage = topology.gpu_lineage(gpu)
    table = (files.read(lineage[-1] / "resource") if lineage else None) or ""
    regions = re.findall(r"^(0x[0-9a-f]+) (0x[0-9a-f]+) ", table, re.MULTILINE)[:6]  # later ones serve SR-IOV
    nbytes = max((int(end, 16) + 1 - int(start, 16) for start, end in regions if int(end, 16)), default=0)
    if not nbytes:
        return Finding("BAR1", "warning", "Its size cannot be read here.", "Run `nvidia-smi -q -d MEMORY` to see it.")
    detail = f"It is {files.size(nbytes)}, which bounds the GPU memory that all processes can register."
    if nbytes >= SMALL_BAR1:
        return Finding("BAR1", "ok", detail)
    remedy = "Turn on Resizable BAR and Above 4G Decoding in the firmware, or keep large buffers in host memory."
    return Finding("BAR1", "warning", detail, remedy)


def iommu(gpu: str, nic: str) -> Finding:
    """Both ends count: the NIC reaches into the GPU's memory, and the GPU writes the NIC's doorbell."""
    modes = {"the GPU": _iommu_mode(topology.gpu_lineage(gpu)), nic: _iommu_mode(NicLink.of(nic).lineage)}
    if translated := [name for name, mode in modes.items() if mode and mode.startswith("DMA")]:
        detail = f"It translates addresses for {' and '.join(translated)}, which can break GPUDirect RDMA."
        remedy = "Boot with iommu=pt (on Arm, iommu.passthrough=1), unless the machine's maker says otherwise."
        return Finding("IOMMU", "warning", detail, remedy)
    if unknown := [name for name, mode in modes.items() if mode not in ("off", "identity")]:
        detail = f"Its mode for {' and '.join(unknown)} cannot be read here."
        return Finding("IOMMU", "warning", detail, "Run `dmesg | grep -i iommu` on the host, and look for Passthrough.")
    return Finding("IOMMU", "ok", f"This kernel translates no addresses for the GPU or {nic}.")


def _iommu_mode(lineage: Sequence[Path]) -> str | None:
    if not lineage:
        return None
    group = lineage[-1] / "iommu_group"
    return files.read(group / "type") if group.is_symlink() else "off"


def acs(gpu: str, nic: str) -> Finding:
    """Access Control Services make a switch send traffic between its ports round by the CPU."""
    if topology.path(gpu, nic) >= topology.Path.HOST_BRIDGE:
        return Finding("ACS", "ok", f"Not checked: no PCIe switch is seen to join the GPU and {nic}.")
    bridges = sorted({*topology.gpu_lineage(gpu)[:-1]} ^ {*NicLink.of(nic).lineage[:-1]})  # below the fork
    controls = {bridge.name: _acs_control(bridge) for bridge in bridges}
    if redirecting := [name for name, control in controls.items() if control and control & ACS_REDIRECTS]:
        detail = f"It is on at {', '.join(redirecting)}, so traffic between the GPU and {nic} detours by the CPU."
        remedy = (
            f'On bare metal, boot with "pci=disable_acs_redir={";".join(redirecting)}", which ends the isolation '
            "of the devices below. A virtual machine needs ACS: turn on ATS in the NIC instead."
        )
        return Finding("ACS", "warning", detail, remedy)
    if unread := [name for name, control in controls.items() if control is None]:
        detail = f"Only root on the host can read whether it is on at {', '.join(unread)}."
        return Finding("ACS", "warning", detail, "Run `sudo lspci -vvv` there: ACSCtl should show ReqRedir-.")
    return Finding("ACS", "ok", f"No switch port between the GPU and {nic} redirects traffic.")


def _acs_control(bridge: Path) -> int | None:
    """0 for a bridge that has no ACS, and None where that cannot be read."""
    try:
        config = (bridge / "config").read_bytes()
    except OSError:
        return None
    if len(config) <= HEADER_BYTES:
        return None
    offset, seen = EXTENDED_CAPABILITIES, set()
    while EXTENDED_CAPABILITIES <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        kind, following, _, control = struct.unpack_from("<4H", config, offset)
        if kind == ACS:
            return int(control)
        offset = following >> 4 & ~3
    return 0

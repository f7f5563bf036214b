"""Each port's state, and the GID and MTU that a queue on it would take."""

from collections.abc import Iterator, Sequence

from gpunetio import Unavailable
from gpunetio.backend import Finding
from gpunetio_verbs_open.config import MTUS, Config
from gpunetio_verbs_open.doctor import files
from gpunetio_verbs_open.verbs import fabric
from gpunetio_verbs_open.verbs.ports import Port

JUMBO = 4200  # room for 4,096 bytes and RoCE's headers


def findings(ports: Sequence[Port], config: Config) -> Iterator[Finding]:
    active = [port for port in ports if port.state.startswith("active")]
    states = "; ".join(f"{one.name} ({'RoCE' if one.is_ethernet else 'InfiniBand'}) is {one.state}" for one in ports)
    if active:
        yield Finding("ports", "ok", f"{states}.")
    elif ports:
        remedy = "Check the cable, then `ip link` for RoCE, or the subnet manager (`sminfo`) for InfiniBand."
        yield Finding("ports", "warning", f"{states}.", remedy)
    for port in active:
        try:
            chosen = fabric.choose(port, config)
        except Unavailable as error:
            yield refusal("fabric", port.name, error)
        else:
            yield from (_gid(chosen), _mtu(chosen))


def refusal(check: str, subject: str, error: Unavailable | str) -> Finding:
    """The drivers' errors give the cause in their first sentence, and then the remedy."""
    cause, _, remedy = str(error).partition(". ")
    return Finding(check, "warning", f"{subject}: {cause.rstrip('.')}.", remedy)


def _gid(chosen: fabric.Fabric) -> Finding:
    port, gid = chosen.port, chosen.gid
    detail = f"{port.name} uses {gid}"
    if not port.is_ethernet:
        return Finding("GID", "ok", f"{detail}, LID {port.lid} and the partition key {chosen.pkey:#06x}.")
    if gid.link == "roce_v1":
        remedy = "Leave gid_index on 'auto', which takes RoCE v2 where the port has it."
        return Finding("GID", "warning", f"{detail}, which no router forwards and no RoCE v2 peer answers.", remedy)
    if (gid.address.ipv4_mapped or gid.address).is_link_local:
        remedy = f"Give {_interface(chosen) or 'its interface'} an IP address, and leave gid_index on 'auto'."
        return Finding("GID", "warning", f"{detail}, which is link-local: no router forwards it.", remedy)
    return Finding("GID", "ok", f"{detail}.")


def _mtu(chosen: fabric.Fabric) -> Finding:
    port, interface = chosen.port, _interface(chosen)
    detail = f"{port.name} sends packets of up to {chosen.mtu} bytes"
    frame = files.read(files.sysfs() / "class/net" / interface / "mtu") if interface else None
    if frame:
        detail += f", on {interface}, whose MTU is {frame}"
    if chosen.mtu < port.mtu:
        return Finding("MTU", "ok", f"{detail}. The config lowers it from {port.mtu}.")
    if port.mtu == max(MTUS):
        return Finding("MTU", "ok", f"{detail}.{' Every switch must carry them too.' if port.is_ethernet else ''}")
    remedy = "Have the subnet manager allow 4096."
    if port.is_ethernet:
        remedy = f"Raise the MTU to {JUMBO} or more on every switch, and then on {interface or 'its interface'}."
    return Finding("MTU", "warning", f"{detail}, which costs bandwidth.", remedy)


def _interface(chosen: fabric.Fabric) -> str | None:
    port = files.sysfs() / "class/infiniband" / chosen.port.device / "ports" / str(chosen.port.number)
    return files.read(port / "gid_attrs/ndevs" / str(chosen.gid.index))

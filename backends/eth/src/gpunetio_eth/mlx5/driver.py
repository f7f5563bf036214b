"""Finds an interface's ConnectX, and opens it. No library is loaded unless Linux shows such a NIC."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from gpunetio import Unavailable
from gpunetio.backend import Candidate, Finding, NicLink, Request, Tier
from gpunetio_eth.sources import Interface
from gpunetio_verbs_open.mlx5 import ports, ruled_out, sysfs, topology

if TYPE_CHECKING:
    from gpunetio_eth.mlx5.device import Mlx5Device


def probe(blank: Candidate, source: Interface | None, request: Request) -> Candidate:
    found = _interfaces()
    if source is None:
        near = sorted(found, key=lambda each: topology.path(request.executor.pci_address, found[each][0]))
        tried = [_tried(probe(replace(blank, nic=each.name), each, request), each, request) for each in near]
        usable = [candidate for candidate in tried if candidate.available]
        return (usable or tried or [blank.unavailable("no interface is on a ConnectX")])[0]
    if source not in found:
        return blank.unavailable(f"{source.name} is not on a ConnectX", "The xdp driver serves any interface.")
    return replace(blank, link=NicLink.of("{}:{}".format(*found[source])), untried=True, hardware_present=True)


def open(source: Interface, request: Request) -> Mlx5Device:
    device = _open(source, request)
    device.choices["path"] = topology.path(request.executor.pci_address, device.port.device).words
    return device


def diagnose(request: Request) -> Iterator[Finding]:
    needed = request.config.driver == "mlx5"
    found = [each for each in _interfaces() if request.source in (None, each.name)]
    if not found:
        detail = f"{request.source} is not on a ConnectX" if request.source else "no interface is on a ConnectX"
        yield Finding("eth mlx5", "failure" if needed else "ok", detail, "Set driver to 'auto'." if needed else "")
    for interface in found:
        tried = _tried(Candidate("mlx5", Tier.DIRECT), interface, request)
        if tried.available:
            yield Finding("eth mlx5", "ok", f"{interface.name}: {', '.join(sorted(tried.capabilities))}")
        elif needed or request.source:
            yield Finding("eth mlx5", "failure" if needed else "warning", tried.reason, tried.remedy)
        else:
            yield Finding("eth mlx5", "ok", f"{interface.name} cannot use it: {tried.reason}. {tried.remedy}")


def _tried(candidate: Candidate, source: Interface, request: Request) -> Candidate:
    try:
        with contextlib.closing(_open(source, request)) as trial:
            return replace(candidate, untried=False, capabilities=frozenset(trial.capabilities))
    except Unavailable as error:
        return ruled_out(candidate, error, hardware_present=True)


def _interfaces() -> dict[Interface, tuple[str, int]]:
    """Those of this namespace that are on an mlx5 NIC, with its name and their port's number."""
    nics = {name: place for name, place in sysfs.interfaces().items() if sysfs.is_mlx5(place[0])}
    return {Interface(name, index): nics[name] for index, name in socket.if_nameindex() if name in nics}


def _open(source: Interface, request: Request) -> Mlx5Device:
    from gpunetio_eth.mlx5.device import Mlx5Device

    name, number = _interfaces().get(source, ("", 0))
    for port in ports.ports_of(name) if name else ():
        if port.number == number:
            return Mlx5Device(source, port, request.config.mlx5, request.executor)
    raise Unavailable(f"The port of {source.name} has gone. Check `rdma link`.")

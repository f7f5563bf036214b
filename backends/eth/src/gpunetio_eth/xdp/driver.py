"""Whether AF_XDP can be had, and on this interface."""

import errno
from collections.abc import Iterator
from dataclasses import replace

from gpunetio import Error, Unavailable
from gpunetio.backend import Candidate, Finding, Request
from gpunetio_eth import interfaces, sources
from gpunetio_eth.xdp import libbpf
from gpunetio_eth.xdp.config import XdpConfig
from gpunetio_eth.xdp.device import XdpDevice
from gpunetio_eth.xdp.failures import PRIVILEGE
from gpunetio_eth.xdp.sockets import XdpSocket

CAPABILITIES = frozenset({"network", "timed_send", "seeded_indices", "filter_sets"})
VIRTUAL_DRIVERS = ("", "veth", "tun", "dummy", "netkit")  # the loopback names none

Obstacle = tuple[str, str]  # a reason, and its remedy


def probe(blank: Candidate, source: sources.Interface | None, request: Request) -> Candidate:
    if obstacle := _obstacle(source, request.config.xdp):
        return blank.unavailable(*obstacle)
    software = source is not None and interfaces.facts(source).driver in VIRTUAL_DRIVERS
    return replace(blank, capabilities=CAPABILITIES, software=software)


def open(source: sources.Interface | None, request: Request) -> XdpDevice:
    if source is None:
        raise Unavailable("The xdp driver needs an interface. Name one with source=.")
    return XdpDevice(request.executor, source, request.config.xdp)


def diagnose(request: Request) -> Iterator[Finding]:
    source = _configured_interface(request)
    if obstacle := _obstacle(source, request.config.xdp):
        reason, remedy = obstacle
        if request.config.driver == "xdp":
            yield Finding("eth xdp", "failure", reason, remedy)
        elif source:  # another driver may serve it
            yield Finding("eth xdp", "warning", reason, remedy)
        else:
            yield Finding("eth xdp", "ok", f"not in use, since {reason}. {remedy}")
    else:
        yield Finding("eth xdp", "ok", f"AF_XDP and libbpf are there for {source.name if source else 'any interface'}")


def _configured_interface(request: Request) -> sources.Interface | None:
    try:
        source = sources.parse(request.source, None) if request.source else None
    except Error:  # not this driver's to report
        return None
    return source if isinstance(source, sources.Interface) else None


def _obstacle(source: sources.Interface | None, config: XdpConfig) -> Obstacle | None:
    try:
        XdpSocket().close()
    except OSError as error:
        if error.errno == errno.EAFNOSUPPORT:
            return "this Linux has no AF_XDP", "Use one built with CONFIG_XDP_SOCKETS, or a udp:// source."
        return f"no AF_XDP socket can be opened ({error.strerror})", PRIVILEGE
    try:
        libbpf.load()
    except Unavailable:
        return f"{libbpf.SONAME} cannot be loaded", libbpf.INSTALL
    return _interface_obstacle(source, config) if source else None


def _interface_obstacle(source: sources.Interface, config: XdpConfig) -> Obstacle | None:
    facts, name = interfaces.facts(source), source.name
    if not facts.ethernet:
        return f"{name} does not carry Ethernet frames", "Use a udp:// source for its traffic."
    if not facts.up:
        return f"{name} is down", f"Bring it up: ip link set {name} up."
    if config.queue is not None and config.queue >= facts.receive_queues:
        return (
            f"{name} has no queue {config.queue}",
            f"Set [backends.eth.xdp] queue to 'all', or to a number below {facts.receive_queues}.",
        )
    return None

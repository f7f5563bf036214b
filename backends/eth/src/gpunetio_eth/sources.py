"""What `source` and `sink` name: capture files, a UDP address, or an interface."""

import os
import re
import socket
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

from gpunetio import ConfigError, Unavailable
from gpunetio.backend import suggest

URL_FORM = "Write it as udp://HOST:PORT, such as udp://239.1.2.3:4991 or udp://[ff02::1%eth0]:4991."
STANDARD_STREAM = Path("-")  # every other path is absolute
ADDRESS = re.compile(r"(?:udp//)?((\[.*\]|[\w.-]*):\d+|\d+(\.\d+){3})")  # a URL that lacks its udp://


@dataclass(frozen=True)
class Files:
    source: Path | None
    sink: Path | None


@dataclass(frozen=True)
class Url:
    host: str  # as typed, less its brackets; empty for every address of this host
    port: int | None  # None leaves it to each receiver

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"udp://{host}" + ("" if self.port is None else f":{self.port}")


@dataclass(frozen=True)
class Interface:
    name: str
    index: int


Source = Files | Url | Interface


def parse(source: str | None, sink: str | None) -> Source:
    """Raises ConfigError for what can never work, and Unavailable for a name that this machine does not have."""
    if "\0" in f"{source}{sink}":
        raise ConfigError("No file, URL or interface has a null character in its name. Take it out.")
    if sink and is_url(sink):
        raise ConfigError(f"sink names a capture file to write, not {sink}. A live source sends too: pass source=.")
    found = _parse(source) if source else Files(None, None)
    if sink and not isinstance(found, Files):
        raise ConfigError(f"Senders on {source} send there, so it takes no sink. Open a second device for the file.")
    return Files(found.source, sink_path(sink) if sink else None) if isinstance(found, Files) else found


def sink_path(text: str) -> Path:
    """Any name can become a file, so one that was surely meant as something else is refused."""
    name = text.strip()
    if name.endswith("/"):
        raise ConfigError(f"{name} names a directory. Name a file in it.")
    if name in _interfaces() or ADDRESS.fullmatch(name):
        raise ConfigError(f"{name} names an interface or an address, but a capture goes to a file. Write ./{name}.")
    return path_of(text)


def _interfaces() -> dict[str, int]:
    return {name: index for index, name in socket.if_nameindex()}


def _parse(source: str) -> Source:
    if is_url(source):
        return _url(source.strip())
    interfaces, path, name = _interfaces(), path_of(source), source.strip()
    if name in interfaces and os.path.isfile(path):
        raise ConfigError(f"{name} is both an interface and a file here. Write ./{name} for the file, or move it away.")
    if name in interfaces:
        return Interface(name, interfaces[name])
    if path == STANDARD_STREAM or os.path.lexists(path):
        return Files(path, None)
    if address := ADDRESS.fullmatch(name):
        raise ConfigError(f"{name} looks like an address. Write udp://{address[1]}.")
    if re.search(r"/|\.[a-z]", name, re.IGNORECASE):  # eth0.100 is an interface's name
        return Files(path, None)
    raise Unavailable(f"There is no interface or file named {name!r}. {suggest(name, interfaces)}")


def is_url(text: str) -> bool:
    return bool(re.match(r"\s*([a-z][a-z0-9+.-]*://|udp:)", text, re.IGNORECASE))


def path_of(text: str) -> Path:
    return STANDARD_STREAM if text.strip() == "-" else Path(os.path.expanduser(text)).absolute()


def _url(text: str) -> Url:
    try:
        parts = urllib.parse.urlsplit(text)
        port = parts.port
    except ValueError as error:
        raise ConfigError(f"{text!r} is no URL: {error}. {URL_FORM}") from None
    if parts.scheme != "udp":
        raise ConfigError(f"{text!r} is no source: the only URLs are udp:// ones. {URL_FORM}")
    if not parts.netloc or parts.path.strip("/") or parts.query or parts.fragment or parts.username or port == 0:
        raise ConfigError(f"{text!r} should have a host, a port from 1 to 65535, and no more. {URL_FORM}")
    host = parts.hostname or ""  # players spell a group udp://@239.1.2.3:4991
    if host.isdigit() or not re.fullmatch(r":?@?(\[.+\]|[^:\[\]]*)(:\d*)?", parts.netloc):
        raise ConfigError(f"{text!r} needs a colon before its port, and brackets round an IPv6 address. {URL_FORM}")
    return Url(re.sub("%25(?=.)", "%", host), port)  # a strict URL escapes the % before a zone

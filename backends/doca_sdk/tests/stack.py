"""What a kernel pays for having both backends compiled in. NVRTC says, so it needs no GPU."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpunetio import Unavailable
from gpunetio._config import Settings
from gpunetio._core.kernels.compile import make_program
from gpunetio._core.kernels.headers import include_path
from gpunetio._runtime.cache import Cache
from gpunetio.backend import Backend

SOURCE = Path(__file__).with_name("stack.cu")
ARCHITECTURE = "sm_90"
LIMITS = {"default limit": (), "no limit": ("-maxrregcount=255",)}  # on registers; what exceeds it spills to the stack
STACK_BYTES, REGISTER_COUNT = 0x12, 0x2F  # attributes in a cubin's .nv.info; the stack includes that of callees
SIZED = 4  # the format of an attribute whose 16-bit field is the length of what follows
SYMBOL = struct.Struct("<I20x")  # an Elf64_Sym, for its name


class Usage(NamedTuple):
    stack: int
    registers: int
    code: int  # in bytes


def usage(source: Path | str, backends: Sequence[type[Backend]], options: Sequence[str] = ()) -> dict[str, Usage]:
    """By kernel, compiled as gpunetio.compile does it."""
    try:
        from gpunetio._runtime.cuda.nvrtc import Nvrtc
    except ImportError:
        raise Unavailable('NVRTC is not installed: pip install "gpunetio[cuda]".') from None
    codes = {("rdma", backend.name): backend.families["rdma"] for backend in backends}
    folders = include_path(codes, Cache(Settings().config.cache_dir))
    sections = _sections(Nvrtc(ARCHITECTURE).build(make_program(source, folders, {}, options)))
    found = _attributes(sections)
    kernels = [name for name, attribute in found if attribute == STACK_BYTES]
    if not kernels:
        raise AssertionError("This NVRTC's binaries give no stack size where we look for it. Report its version.")
    return {
        name: Usage(found[name, STACK_BYTES], found[name, REGISTER_COUNT], len(sections[f".text.{name}"]))
        for name in kernels
    }


def _attributes(sections: dict[str, bytes]) -> dict[tuple[str, int], int]:
    names = [_text(sections[".strtab"], start) for (start,) in SYMBOL.iter_unpack(sections[".symtab"])]
    info, at, found = sections[".nv.info"], 0, {}
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        if attribute in (STACK_BYTES, REGISTER_COUNT):
            symbol, value = struct.unpack_from("<II", info, at + 4)
            found[names[symbol], attribute] = value
        at += 4 + size * (form == SIZED)
    return found


def _sections(elf: bytes) -> dict[str, bytes]:
    table, entry_bytes, count, names = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ", elf, table + index * entry_bytes) for index in range(count)]
    return {_text(elf, headers[names][1] + name): elf[start : start + size] for name, start, size in headers}


def _text(data: bytes, start: int) -> str:
    return data[start : data.index(0, start)].decode()

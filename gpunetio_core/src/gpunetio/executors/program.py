"""What goes into a compiler, and what is read back out of the binary."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpunetio.errors import CompileError


@dataclass(frozen=True)
class Program:
    source: str
    name: str  # the file name in the compiler's messages
    options: tuple[str, ...]  # the user's, and a -D for each define
    include_dirs: tuple[Path, ...]

    def flags(self) -> list[str]:
        standard = [] if any(option.lstrip("-").startswith("std=") for option in self.options) else ["-std=c++17"]
        return [*standard, "-w", *(f"-I{path}" for path in self.include_dirs), *self.options]

    def error(self, log: str, advice: str = "") -> CompileError:
        """Leads with the user's own line, even when the compiler failed deep inside a header."""
        mention = re.compile(rf"(?<![\w/.]){re.escape(self.name)}[:(](\d+)|at line (\d+) of \"?{re.escape(self.name)}")
        lines = [line for line in log.splitlines() if not line.startswith("In file included")]
        first_error = next((line for line in lines if re.search(r"error\b|undefined reference", line)), "")
        found = mention.search(first_error) or mention.search("\n".join(lines)) or mention.search(log)
        number = int(found[1] or found[2]) if found else None
        source = self.source.split("\n")
        if number is None or not 1 <= number <= len(source):
            return CompileError(f"{self.name} does not compile. {advice}\n{log}".rstrip(), log)
        lead = f"{self.name}:{number} does not compile. {advice}".rstrip()
        return CompileError(f"{lead}\n    {source[number - 1].strip()}\n\n{log}".rstrip(), log, number)


class Compiler(ABC):
    identity: str  # changes whenever the same program would give another binary
    prelude: str = ""  # includes that it adds to every program

    @abstractmethod
    def build(self, program: Program) -> bytes:
        """A loadable binary that also holds each kernel's signature."""


@dataclass(frozen=True)
class Parameter:
    type: str  # as gpunetio/core/signature.cuh spells it
    size: int
    offset: int  # within the kernel's block of parameters


Signature = tuple[Parameter, ...]


def describe_kernels(names: Iterable[str]) -> str:
    """Source that leaves these kernels' signatures in the binary."""
    lines = ["", '#line 1 "<signatures>"', "#include <gpunetio/core/signature.cuh>"]
    return "\n".join(lines + [f"GPUNETIO_SIGNATURE({name})" for name in names]) + "\n"


SIGNATURE_TEXT = re.compile(rb"gpunetio-kernel (\w+)\(([^)\0]*)\)")


def read_signatures(binary: bytes) -> dict[str, Signature]:
    signatures = {}
    for name, text in SIGNATURE_TEXT.findall(binary):
        parameters, end = [], 0
        for spelling, size, alignment in (part.split("/") for part in text.decode().split(";")[:-1]):
            offset = end + -end % int(alignment)
            parameters.append(Parameter(spelling, int(size), offset))
            end = offset + int(size)
        signatures[name.decode()] = tuple(parameters)
    return signatures

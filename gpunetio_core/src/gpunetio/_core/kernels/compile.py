"""gpunetio.compile."""

import logging
import os
import re
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy

from gpunetio._core.device import Device
from gpunetio._core.kernels import deferred, headers
from gpunetio._core.kernels.module import Kernel, Module
from gpunetio._errors import CompileError, CompileWarning, UsageError
from gpunetio._runtime import ranges
from gpunetio._runtime.build import build
from gpunetio._runtime.cache import Cache
from gpunetio._runtime.cpu import checker
from gpunetio._runtime.executor import Executor
from gpunetio._runtime.program import Function, Program, read_notes, read_signatures

LOG = logging.getLogger("gpunetio.compile")
MAX_SOURCE_BYTES = 16 << 20
MAX_NAME_EXPRESSION = 4096
# Our own kernels mostly wait, and several ranks' grids must be resident together. __launch_bounds__ overrides it.
BUILT_IN_REGISTERS = "-maxrregcount=64"
Defines = Mapping[str, str | int | float | bool | None]

# Unloading waits for every kernel, so a module stays for the life of the process, and is loaded only once.
_loaded: dict[tuple[Executor, str], dict[str, Function]] = {}


def compile(
    source: str | os.PathLike[str],
    *devices: Device,
    defines: Defines | None = None,
    options: Sequence[str] = (),
    name_expressions: Sequence[str] = (),
) -> Module:
    """Compiles CUDA source, or the file at a `Path`, with the devices' backends, and loads its kernels.

    The module has each `extern "C"` kernel, and each C++ kernel in `name_expressions`, under that same text:
    `module["scale<float>"]`. `defines` are macros, and `options` go to the compiler. What the compiler warns of in
    your own code comes as a `CompileWarning`.
    """
    if not devices or not all(isinstance(device, Device) for device in devices):
        raise TypeError("compile() takes the source, then one or more devices from gpunetio.open().")
    executor = devices[0]._executor
    for device in devices:
        device._check_open()
        if device._executor is not executor:
            raise UsageError("One kernel runs in one place: open its devices with the same executor and gpu.")

    cache = Cache(devices[0]._config.cache_dir)
    codes = {(device.info.family, port.candidate.backend): port.code for device in devices for port in device._ports}
    own = {name: value for device in devices for port in device._ports for name, value in port.driver.defines.items()}
    checked = {checker.MACRO: 1} if any(device._checker for device in devices) else {}
    unrecorded = {} if any(device._config.recorder for device in devices) else {"GPUNETIO_RECORDER": 0}
    macros: Defines = {**own, **checked, **unrecorded, **(defines or {})}
    program = make_program(source, headers.include_path(codes, cache), macros, options, name_expressions)
    start = time.monotonic()
    with ranges.around(devices[0]._owner.ranges, f"compile {program.name}"):
        built = build(program, executor.compiler(), cache)
    LOG.debug("%s is ready after %.3f s, as %s.", program.name, time.monotonic() - start, built.path)
    if said := read_notes(built.binary).warnings:
        warnings.warn("\n".join(said), CompileWarning, stacklevel=2)
    if (key := (executor, built.path.name)) not in _loaded:
        # No lock spans the load, which takes the executor's own. If two threads load, both use the first's module.
        _loaded.setdefault(key, executor.load(built.path, read_signatures(built.binary)))
    functions = {program.aliases.get(name, name): function for name, function in _loaded[key].items()}
    if not (built.may_defer and functions):
        return Module({name: Kernel(name, function, devices) for name, function in functions.items()})
    starters = {
        family: compile(deferred.SOURCE, *devices, defines=deferred.defines_for(family)).start_deferred
        for family in {device.info.family for device in devices}
    }
    return Module({name: deferred.DeferringKernel(name, one, devices, starters) for name, one in functions.items()})


def make_program(
    source: str | os.PathLike[str],
    folders: tuple[Path, ...],
    defines: Defines,
    options: Sequence[str],
    name_expressions: Sequence[str] = (),
) -> Program:
    name, folder = "kernel.cu", None
    if isinstance(source, os.PathLike):
        path = Path(source).absolute()
        name, folder = re.sub(r"[^\w.-]", "_", path.name), path.parent
        try:
            with path.open(encoding="utf-8") as file:
                source = file.read(MAX_SOURCE_BYTES + 1)
        except (OSError, UnicodeDecodeError) as error:
            raise CompileError(f"{path} cannot be read as UTF-8 text: {error}.") from None
    if not isinstance(source, str):
        raise TypeError(f"The source must be text or a Path, not {type(source).__name__}.")
    if len(source) > MAX_SOURCE_BYTES or "\0" in source:
        raise CompileError(f"The source must be text of at most {MAX_SOURCE_BYTES} characters, with no NUL.")
    if re.fullmatch(r"[\w./~-]+\.cuh?", source):
        raise TypeError(f"The source is a file's name, where text is expected. Pass pathlib.Path({source!r}).")
    if not isinstance(options, list | tuple) or not all(isinstance(one, str) and "\0" not in one for one in options):
        raise TypeError('options= takes a list of strings, such as ["-I/opt/include"].')
    flags = (*(_define(key, value) for key, value in defines.items()), *_join_values(options))
    if not isinstance(name_expressions, list | tuple) or not all(isinstance(one, str) for one in name_expressions):
        raise TypeError('name_expressions= takes a list of strings, such as ["scale<float>"].')
    expressions = tuple(map(_check_name_expression, dict.fromkeys(name_expressions)))
    program = Program(source.removeprefix("\ufeff"), name, flags, folders, folder, expressions)
    return (
        replace(program, options=(*flags, BUILT_IN_REGISTERS, "-DGPUNETIO_OWN_KERNELS"))
        if program.is_built_in
        else program
    )


def _check_name_expression(text: str) -> str:
    """It is pasted into source, so it must be a name with template arguments, and nothing more."""
    rest = text if len(text) <= MAX_NAME_EXPRESSION and re.fullmatch(r"[\w :<>,*&()\[\]+\-.'!=|~^?]+", text) else ""
    for brackets, replacement in ((r"\([^()]*\)", " 0 "), (r"<[^<>()]*>", " ")):
        count = 1
        while count:
            rest, count = re.subn(brackets, replacement, rest)
    if not re.fullmatch(r"&?(:: *)?[^\W\d]\w*( *:: *[^\W\d]\w*)*", rest.strip()):
        raise UsageError(f'name_expressions= cannot take {text!r:.200}. Each names one kernel, as "ns::scale<int>".')
    return text


def _define(name: str, value: object) -> str:
    text = "1" if value is None else str(int(value)) if isinstance(value, bool | numpy.bool_) else str(value)
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or re.search(r"[\n\r\0]|\\$", text):
        raise UsageError(f"defines= cannot take {name!r}: {value!r}. A name is an identifier, and a value one line.")
    return f"-D{name}={text}"


def _join_values(options: Sequence[str]) -> Iterator[str]:
    """One spelling for each option that both compilers know."""
    remaining = iter(options)
    for option in remaining:
        joined = option + next(remaining, "") if option in ("-I", "-D", "-U") else option
        yield re.sub("^--include-path=", "-I", re.sub("^--define-macro=", "-D", joined))

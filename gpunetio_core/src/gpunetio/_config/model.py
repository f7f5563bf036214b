"""The keys of gpunetio.toml."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

LONGEST_TIMEOUT = 1e9  # seconds; its nanoseconds fit 64 bits

_LOADS_CODE = object()
_T = TypeVar("_T")

LoadsCode = Annotated[_T, _LOADS_CODE]
"""The type of a setting that decides which code is loaded or run, as in `library: LoadsCode[str]`. A gpunetio.toml
that is only found in the current folder may not change it."""


class Section(BaseModel):
    """A table of the config. A backend's `config_model` derives from it."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)  # every open() imports every backend

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed_by_people(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        options = (annotation, *get_args(annotation))
        if isinstance(value, bool) and bool not in options:
            raise ValueError("it takes no true or false")  # pydantic would make a number of it
        if isinstance(value, str) and any(get_origin(option) is Literal for option in options):
            return value.strip().lower()
        return value


def code_settings(table: BaseModel) -> Iterator[tuple[str, ...]]:
    """The key of each `LoadsCode` setting, in it or in a table within it, that does not have its default."""
    for name, field in type(table).model_fields.items():
        value, key = getattr(table, name), field.alias or name
        if _LOADS_CODE in field.metadata or _loads_code(field.annotation):
            if value != field.get_default(call_default_factory=True):
                yield (key,)
            continue
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
        if isinstance(value, BaseModel):
            yield from ((key, *inner) for inner in code_settings(value))
        elif items and any(isinstance(item, BaseModel) and any(code_settings(item)) for item in items):
            yield (key,)


def _loads_code(annotation: Any) -> bool:
    return annotation is _LOADS_CODE or any(map(_loads_code, get_args(annotation)))


def _list(value: Any) -> Any:
    """One name, a list, or a list as a variable spells it: `a,b` or `["a", "b"]`."""
    if isinstance(value, str):
        value = [name for name in value.strip("[] ").split(",") if name.strip()]
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(name.strip(" \"'") if isinstance(name, str) else name for name in value)
    return value


def _names(value: Any) -> Any:
    value = _list(value)
    return tuple(name.lower() if isinstance(name, str) else name for name in value) if type(value) is tuple else value


def _nics(names: tuple[str, ...]) -> tuple[str, ...]:
    """A NIC's name keeps its case."""
    if words := {"auto", "several"}.intersection(map(str.lower, names)):
        if len(names) > 1:
            raise ValueError(f"'{min(words)}' stands alone, not in a list of NICs")
        return tuple(words)
    if len(set(names)) < len(names) or "" in names:
        raise ValueError("each name in it should be another NIC's")
    return names


def _folder(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike | None) or value == "" or "\0" in str(value):
        raise ValueError("it should be the path of a folder")
    return value


def _place(value: Any) -> Any:
    """A Path is made absolute, so that it is never taken for an interface."""
    if isinstance(value, os.PathLike):
        value = os.path.abspath(os.fsdecode(value))
    if value is not None and not (isinstance(value, str) and value.strip() and "\0" not in value):
        raise ValueError("it should name a capture file, a udp:// URL or an interface")
    return value


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]


class FamilyConfig(Section):
    backend: Names = Field(default=("auto",), min_length=1)
    require: Names = ()


class RdmaConfig(FamilyConfig):
    also: Names = ()
    nic: Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_list), AfterValidator(_nics)] = ("auto",)


class EthConfig(FamilyConfig):
    source: Annotated[str | None, BeforeValidator(_place)] = None
    sink: Annotated[str | None, BeforeValidator(_place)] = None


class Config(Section):
    executor: Literal["auto", "cuda", "cpu"] = "auto"
    timeout: float = Field(default=30, gt=0, le=LONGEST_TIMEOUT, allow_inf_nan=False)
    gpu: int | None = Field(default=None, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**64)
    check: bool = False
    recorder: bool = True
    dump_dir: Annotated[Path | None, BeforeValidator(_folder)] = None
    cache_dir: Annotated[LoadsCode[Path | None], BeforeValidator(_folder)] = None
    rdma: RdmaConfig = RdmaConfig()
    eth: EthConfig = EthConfig()
    dma: FamilyConfig = FamilyConfig()
    backends: dict[str, dict[str, Any]] = {}

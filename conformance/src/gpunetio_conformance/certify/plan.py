"""The stages and the open questions, from plan.toml."""

import functools
import re
import tomllib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from gpunetio_conformance.facts import Facts

FIRST_TRANSFER = "first_transfer"  # stands as a test's name for a stage's trial
ACK_TIMEOUT = "17"  # about 4 s, so that the NIC gives up on a closed peer before the suite's deadline does


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Stage(Entry):
    name: str
    kind: Literal["rdma", "team", "eth", "link", "nics"] = "rdma"
    backend: str | None = None  # the config's choice, if None
    settings: dict[str, str] = {}  # keys of the backend's table

    @property
    def family(self) -> str:
        return {"link": "rdma", "nics": "team"}.get(self.kind, self.kind)


class Need(Entry):
    """What must be true of a device for its tests to bear on a question."""

    words: str
    fact: str  # a key of its details or limits, "executor", "driver" or "capabilities"
    pattern: str

    def holds(self, end: Facts) -> bool:
        own = {"executor": end.executor, "driver": end.driver, "capabilities": " ".join(end.capabilities)}
        return bool(re.search(self.pattern, str({**end.limits, **end.details, **own}.get(self.fact, ""))))


class Question(Entry):
    name: str
    topic: str
    assumption: str
    if_wrong: str
    stages: list[str] = []
    tests: list[str] = []  # each as pytest's -k, with only `and` and `not`; by default, all
    needs: list[str] = []
    refusal: str | None = None  # a pattern: an error from `open` that fits it refutes the assumption
    by_hand: str | None = None  # what a person must do, if no stage can answer it


class Plan(Entry):
    quick: dict[str, list[str]]  # by family
    needs: dict[str, Need]
    stages: list[Stage]
    questions: list[Question]

    def variables(self, stage: Stage) -> dict[str, str]:
        """Every key that any stage names is set, so that a config file cannot change what a stage is about."""
        if not stage.backend:
            return {}
        tables = {stage.backend, "verbs_open"} if stage.backend == "doca_sdk" else {stage.backend}  # which it inherits
        keys = {(one.backend, key): "auto" for one in self.stages if one.backend in tables for key in one.settings}
        if "verbs_open" in tables:
            keys["verbs_open", "ack_timeout"] = ACK_TIMEOUT
        keys |= {(stage.backend, key): value for key, value in stage.settings.items()}
        return {
            f"GPUNETIO_BACKENDS__{table}__{key}".upper().replace(".", "__"): to for (table, key), to in keys.items()
        }


@functools.cache
def load() -> Plan:
    return Plan.model_validate(tomllib.loads(Path(__file__).with_suffix(".toml").read_text()))


def selects(expression: str, test: str) -> bool:
    return all(
        (term.removeprefix("not ").lower() in test.lower()) != term.startswith("not ")
        for term in expression.split(" and ")
    )

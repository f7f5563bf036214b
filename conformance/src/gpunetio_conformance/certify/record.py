"""What a run found. docs/hardware.md describes the JSON."""

from typing import Literal

from pydantic import BaseModel

from gpunetio_conformance.facts import Facts, Finding
from gpunetio_conformance.verdict import Result

VERSION = 1
PASSED, FAILED, NOTHING_CONFIRMED, INTERRUPTED = 0, 1, 3, 130

Word = Literal["confirmed", "refuted", "not tested"]


class Trial(BaseModel):
    """What came of opening a device, and of one transfer."""

    facts: Facts | None = None  # if it opened
    refusal: str = ""  # if it did not
    is_usage: bool = False  # the refusal is of the config or the arguments
    why_no_card: str = "no NIC was found"  # of the NIC that refused
    failure: str = ""


class StageRecord(BaseModel):
    name: str
    outcome: Literal["passed", "failed", "unavailable", "cut short", "not run"] = "not run"
    reason: str = "the run had not reached it"
    command: str = ""
    seconds: float = 0
    ends: dict[str, Facts] = {}
    why_no_card: str = "no device opened"
    is_whole: bool = False  # no test was left out by choice
    tests: list[Result] = []
    output: str = ""  # its end, after a failure


class Answer(BaseModel):
    name: str
    topic: str
    assumption: str
    if_wrong: str
    answer: Word
    why: str
    evidence: list[str] = []  # a line for each stage


class Record(BaseModel):
    version: int = VERSION
    gpunetio: str
    written: str = ""
    command: str
    status: int = INTERRUPTED  # the exit status
    summary: str = ""
    objections: list[str] = []
    finished: bool = False
    machine: dict[str, str] = {}
    findings: list[Finding] = []
    tools: dict[str, str] = {}  # each command's output
    answers: list[Answer] = []
    stages: list[StageRecord] = []

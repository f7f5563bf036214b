"""Keeps the verdict of a run between two hosts. Both are told the same, and so come to the same."""

import re
import shlex
from collections.abc import Mapping, Sequence

from gpunetio_conformance.hosts.messages import Hello, Over
from gpunetio_conformance.verdict import Result, Verdict

CONNECTOR, LISTENER = "connector", "listener"
OTHER = {CONNECTOR: LISTENER, LISTENER: CONNECTOR}


class Results:
    def __init__(self, verdict: Verdict, address: str) -> None:
        self.verdict = verdict
        self._address = address  # the listener's
        self._hellos: Mapping[str, Hello] = {}
        self._finished: dict[str, dict[str, None]] = {CONNECTOR: {}, LISTENER: {}}

    def meet(self, hellos: Mapping[str, Hello]) -> None:
        self._hellos, verdict = hellos, self.verdict
        verdict.ends = {name: hellos[name].facts for name in (CONNECTOR, LISTENER)}
        verdict.strict = any(hello.strict for hello in hellos.values())
        chosen = hellos[CONNECTOR]
        verdict.family, verdict.seed, verdict.soak = chosen.family, chosen.seed, chosen.soak

    def record(self, near: str, result: Result) -> None:
        direction = f"{near} to {OTHER[near]}" if result.crosses else f"{near} alone"
        command = self._repeating(near, result) if result.outcome == "failed" else ""
        self.verdict.record(result.model_copy(update={"direction": direction, "command": command}))
        if result.finished:
            self._finished[near][result.name] = None

    def finished(self, near: str) -> list[str]:
        return list(self._finished[near])

    def end_turn(self, over: Over) -> None:
        verdict = self.verdict
        verdict.problems += over.problems
        verdict.left_out = list(dict.fromkeys([*verdict.left_out, *over.left_out]))
        verdict.cut_short |= over.cut_short

    def close(self, asked_of_listener: Sequence[str]) -> None:
        verdict = self.verdict
        if missing := [name for name in asked_of_listener if name not in self._finished[LISTENER]]:
            verdict.problems.append(f"The listener did not run {len(missing)} of the tests, such as {missing[0]}.")
        if not any(one.crosses and one.outcome != "skipped" for one in verdict.results.values()):
            verdict.problems.append("No test crossed the link.")

    def _repeating(self, near: str, result: Result) -> str:
        """Made here from quoted values: a command of the peer's own wording must not reach a user's shell."""
        verdict = self.verdict
        choice = [*(["--soak", f"{verdict.soak:g}"] if verdict.soak else []), "--seed", str(verdict.seed)]
        choice += [*([] if verdict.family == "rdma" else ["--family", verdict.family]), "--test", result.name]
        if not result.crosses:
            return f"{self._command(near, choice)}  # on the {near}"
        listen = self._command(LISTENER, ["--listen", self._address])
        return f"{self._command(CONNECTOR, ['--connect', self._address, *choice])}  # with the listener: {listen}"

    def _command(self, end: str, words: Sequence[str]) -> str:
        facts = self._hellos[end].facts
        subject = ["--backend", facts.backend]
        if self._hellos[end].pyverbs:
            subject = ["--pyverbs", facts.nic or "", "--gid-index", facts.details.get("gid_index", "0")]
        settings = {name: value for name, value in facts.settings.items() if re.fullmatch(r"GPUNETIO_\w+", name)}
        variables = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
        return " ".join([*variables, shlex.join(["gpunetio", "conformance", *subject, *words])]).replace("\n", " ")

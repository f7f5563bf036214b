"""The plan as Markdown, for `--list`. docs/hardware.md holds a copy, which a test compares."""

import itertools
from collections.abc import Iterable, Sequence

from gpunetio_conformance.certify import plan

_RUNS = {
    "rdma": "The rdma suite",
    "team": "The team suite",
    "nics": "The team suite over two NICs, with `--second-nic`",
    "eth": "The eth suite, with `--source`",
    "link": "The rdma suite between two hosts, with `--connect`",
}


def as_markdown() -> str:
    whole = plan.load()
    stages = (
        (f"`{one.name}`", _RUNS[one.kind], f"`{one.backend}`" if one.backend else "The config's", _settings(one))
        for one in whole.stages
    )
    parts = ["### Stages", _table(("Stage", "Runs", "Backend", "Settings"), stages)]
    for topic, questions in itertools.groupby(whole.questions, lambda one: one.topic):
        rows = ((one.assumption, _method(one, whole), one.if_wrong) for one in questions)
        parts += [f"### {topic}", _table(("Assumption", "Stages, and the `-k` of their tests", "If it is wrong"), rows)]
    return "\n\n".join(parts)


def _settings(stage: plan.Stage) -> str:
    return ", ".join(f'`{key} = "{value}"`' for key, value in stage.settings.items())


def _method(question: plan.Question, whole: plan.Plan) -> str:
    if question.by_hand:
        return f"By hand: {question.by_hand}"
    tests = f"`{' or '.join(question.tests)}`" if question.tests else "all"
    needs = " and ".join(whole.needs[name].words for name in question.needs)
    return f"{', '.join(question.stages)}: {tests}" + (f", with {needs}" if needs else "")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |".replace("|  |", "| |") for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])

"""What the stages say of each question. Only a real NIC confirms or refutes one."""

import re
from collections.abc import Sequence

from gpunetio_conformance.certify.plan import Plan, Question, selects
from gpunetio_conformance.certify.record import Answer, StageRecord, Word
from gpunetio_conformance.verdict import count

MOST_NAMES = 3


def answer(question: Question, plan: Plan, stages: Sequence[StageRecord]) -> Answer:
    about = question.model_dump(include={"name", "topic", "assumption", "if_wrong"})
    if question.by_hand:
        return Answer(**about, answer="not tested", why=f"It needs a person: {question.by_hand}.")
    weighed = {stage.name: _weigh(question, plan, stage) for stage in stages if stage.name in question.stages}
    evidence = [f"{name}: {words}" for name, (_, words) in weighed.items()]
    word: Word
    for word in "refuted", "confirmed":
        if names := [name for name, (said, _) in weighed.items() if said == word]:
            return Answer(**about, answer=word, why=f"On a NIC, in {', '.join(names)}.", evidence=evidence)
    # The stage that came nearest to an answer gives the reason.
    nearest = max((one for one in stages if one.name in weighed), key=lambda one: (bool(one.tests), bool(one.command)))
    return Answer(
        **about, answer="not tested", why=f"In {nearest.name}, {weighed[nearest.name][1]}.", evidence=evidence
    )


def _weigh(question: Question, plan: Plan, stage: StageRecord) -> tuple[Word, str]:
    if stage.outcome == "unavailable":
        refutes = question.refusal and re.search(question.refusal, stage.reason) and not stage.why_no_card
        return "refuted" if refutes else "not tested", f"the device did not open: {stage.reason.rstrip('.')}"
    # Between two hosts, a test that ran on each alone says nothing of the link.
    tests = [one for one in stage.tests if one.crosses or not one.direction]
    groups = [[one for one in tests if selects(expression, one.name)] for expression in question.tests or [""]]
    chosen = list({one.label: one for group in groups for one in group}.values())
    if not any(one.finished for one in chosen):
        return "not tested", f"none of its tests ran: {stage.reason.rstrip('.') or '--quick left them out'}"

    failed = [one.label for one in chosen if one.outcome == "failed"]
    found = ", ".join(f"{number} {outcome}" for outcome, number in count(chosen).items() if number)
    if failed:
        found += f" ({', '.join(failed[:MOST_NAMES])}{', and more' * (len(failed) > MOST_NAMES)})"
    needs = [plan.needs[name] for name in question.needs]
    if stage.why_no_card:
        return "not tested", f"no NIC took part, as {stage.why_no_card}. On the stand-in, {found}"
    if lacking := [need.words for need in needs if not stage.ends or not all(map(need.holds, stage.ends.values()))]:
        return "not tested", f"it needs {' and '.join(lacking)}. Without that, {found}"
    if failed:
        return "refuted", found
    if not stage.is_whole or not all(one.finished for one in chosen):
        return "not tested", f"only some of its tests ran, of which {found}"
    if not all(any(one.outcome == "passed" for one in group) for group in groups):
        reasons = dict.fromkeys(one.message for one in chosen if one.outcome == "skipped")
        return "not tested", f"tests that it needs did not run ({'; '.join(reasons) or 'there are none'}): {found}"
    return "confirmed", found

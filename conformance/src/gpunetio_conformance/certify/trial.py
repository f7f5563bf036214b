"""Opens a stage's device and makes one transfer, in a process of its own: python -m ... FILE BACKEND [SOURCE].

It writes FILE after each step, so that a crash or a hang leaves what was known."""

import contextlib
import os
import sys
from pathlib import Path

import pytest

import gpunetio
from gpunetio_conformance.cards import why_no_function
from gpunetio_conformance.certify.record import Trial
from gpunetio_conformance.facts import Facts
from gpunetio_conformance.launcher import close_after_test
from gpunetio_conformance.link import Link
from gpunetio_conformance.script import PATIENCE
from gpunetio_conformance.steps import Call


def main(file: Path, backend: str | None, source: str | None) -> None:
    trial = Trial()
    if nic := source or os.environ.get("GPUNETIO_RDMA__NIC"):
        trial.why_no_card = why_no_function(nic)
    file.write_text(trial.model_dump_json())
    with contextlib.ExitStack() as closing:
        try:
            if source:
                trial.facts = Facts.of(closing.enter_context(gpunetio.open("eth", backend=backend, source=source)).info)
            else:
                dev = gpunetio.open("rdma", backend=backend, timeout=PATIENCE)
                closing.callback(close_after_test, dev)
                trial.facts = Facts.of(dev.info)
                file.write_text(trial.model_dump_json())
                link = Link(dev, dev)
                link.near.run(Call.put_signal(bytes=link.near.memory.nbytes), Call.wait())
                link.far.expect((0, link.near.before))
                link.far.expect_signals(1)
        except (gpunetio.Error, AssertionError, pytest.fail.Exception) as error:
            if trial.facts:
                trial.failure = str(error) or "The signal did not follow the put."
            else:
                trial.refusal = str(error)
                trial.is_usage = isinstance(error, gpunetio.ConfigError | gpunetio.UsageError)
        file.write_text(trial.model_dump_json())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] or None, sys.argv[3] if sys.argv[3:] else None)

"""A soak passes a sound backend, repeats itself from a seed, and fails a backend with a rare fault or a leak."""

import os
import re
import subprocess
import sys

import pytest

from gpunetio_conformance.soak import usage
from gpunetio_conformance.soak.rounds import FEWEST_ROUNDS, Soak

# Loses the last byte of file reads of one size.
RARELY_SHORT = """
import pathlib
from gpunetio_dma import Dma

pathlib.Path("include").mkdir(exist_ok=True)
pathlib.Path("include/broken.cuh").write_text('''
#include <gpunetio_dma/dma.cuh>
namespace gpunetio::dma {
struct Broken : local::Queue {
    GPUNETIO_DEVICE Ticket read(Control control, Local dst, Place src, uint64_t bytes, Post when) {
        return Queue::read(control, dst, src, bytes - (bytes == 257), when);
    }
};
}
''')
folders = pathlib.Path("include").absolute(), *Dma.families["dma"].include_dirs
Dma.families = {"dma": type(Dma.families["dma"])("broken.cuh", "gpunetio::dma::Broken", folders)}
"""

LEAKS = """
import os, threading
from gpunetio_dma.local.device import LocalDevice

real_queue, kept = LocalDevice.queue, []

def queue(*arguments):
    kept.append((b"x" * (8 << 20), os.open(os.devnull, os.O_RDONLY)))
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    return real_queue(*arguments)

LocalDevice.queue = queue
"""


@pytest.fixture
def soak(tmp_path):
    def run(family, seed, fault=None):
        command = [sys.executable, "-m", "gpunetio_conformance", "--family", family, "--soak", "0.1", "--seed", seed]
        if fault:
            (tmp_path / "broken.py").write_text(fault)
            command += ["-p", "broken"]
        environment = os.environ | {"GPUNETIO_EXECUTOR": "cpu", "GPUNETIO_BACKENDS__VERBS_OPEN__DRIVER": "soft"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == (1 if fault else 0), done.stdout + done.stderr
        return done.stdout

    return run


def figures(output):
    return dict(pair.split("=") for pair in re.search(r"^soak: (seed=.*)", output, re.MULTILINE)[1].split(", "))


@pytest.mark.thorough
def test_a_seed_gives_the_same_operations_twice(soak):
    first, again = figures(soak("rdma", "5")), figures(soak("rdma", "5"))
    for name in "fingerprint", "operations", "bytes":
        assert first[name] == again[name]


def test_each_seed_and_round_draws_its_own_numbers(monkeypatch):
    monkeypatch.setattr(usage, "measure", lambda: dict.fromkeys(usage.ALLOWANCE, 0))
    drawn = []

    def fingerprint(seed):
        def one_round(random):
            drawn.append(random.bytes(8))
            soak.describe(drawn[-1:])

        soak = Soak(0, seed)
        soak.play(one_round)
        return soak.summary()["fingerprint"]

    assert fingerprint(5) != fingerprint(6)
    assert len(set(drawn)) == 2 * FEWEST_ROUNDS


@pytest.mark.parametrize("family", ["dma", "eth"])
@pytest.mark.thorough
def test_a_short_soak_passes_and_says_what_it_did(soak, family):
    did = figures(soak(family, "7"))
    assert (did["seed"], did["rounds"]) == ("7", "12")
    assert min(int(did[name]) for name in ("operations", "bytes", "wraps_16_bit", "wraps_32_bit")) > 0


@pytest.mark.slow
def test_a_rare_wrong_byte_fails_it_with_the_seed_and_round(soak):
    output = soak("dma", "7", RARELY_SHORT)
    assert re.search(r"seed 7 failed in round \d+: The target: \d+ of \d+ elements differ", output), output
    assert "--seed 7 repeats" in output


@pytest.mark.slow
def test_a_leak_fails_it_with_the_seed(soak):
    output = soak("dma", "7", LEAKS)
    assert re.search("seed 7 failed .* leaks: memory_bytes grew .* descriptors grew .* threads grew", output), output


@pytest.mark.parametrize(
    ("held", "grown"),
    [([1, 5, 9, 9, *[9] * 8], 0), ([9] * 10 + [99, 9], 0), (range(12), 7)],
    ids=["warming up", "a peak", "a leak"],
)
def test_only_lasting_growth_after_warming_up_counts(held, grown):
    assert set(usage.growth([dict.fromkeys(usage.ALLOWANCE, amount) for amount in held]).values()) == {grown}

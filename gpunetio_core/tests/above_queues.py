"""Runs tests of teams, experts, channels and calls from Python on another driver. WHOLE_SUITE=1 runs all that fit."""

import os
import re
from pathlib import Path

HERE = Path(__file__).parent
FILES = ("test_channel", "test_stream_calls", "team/test_barrier", "team/test_collectives", "team/test_losses")
FILES += ("moe/test_results",)
INJECTING_FAULTS = "reuse_the_source or sources_late or a_put_to_a_third_rank"
OF_OTHER_DRIVERS = f"p2p or test_dma_ or {INJECTING_FAULTS}"
SUBSET = """
    talks_to_a_waiting_kernel exactly_their_range receive_gives_its_length every_put_of_every_queue
    calls_each_from_a_kernel after_a_kill
    one_expert_for_all
"""


def command(python, folder, without=()):
    chosen = f"not ({' or '.join((OF_OTHER_DRIVERS, *without))})"
    if os.environ.get("WHOLE_SUITE") != "1":
        chosen += f" and ({' or '.join(SUBSET.split())})"
    files = [HERE / f"{name}.py" for name in FILES]
    return [python, "-m", "pytest", "-p", "no:cacheprovider", f"--basetemp={folder / 'inner'}", "-k", chosen, *files]


def assert_passed(done):
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= len(SUBSET.split()), done.stdout

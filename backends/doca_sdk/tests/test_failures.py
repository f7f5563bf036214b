"""Each of the SDK's calls fails in turn: the error names it, the backend stays, and nothing is left behind."""

import gc
import os
import re
import sys
import warnings
from dataclasses import dataclass, field
from unittest import mock

import pytest
from backends.verbs_open.tests.cards import gpu
from backends.verbs_open.tests.double import roce
from backends.verbs_open.tests.processes import descriptors

import gpunetio
from gpunetio_doca_sdk.sdk import declarations

from .stand_in import DESCRIPTIONS
from .test_gpu_rings import fail_a_post_beside_a_kernel

STAGES = ("open", "register", "queue", "connect", "reset", "close_queue", "close")
EVERYTHING = {"doorbell": "no_record", "ordering": "in_order", "congestion_hint": "01", "traffic_class": 8}
HAVE_A_SECOND_WAY = {"doca_uar_create", "doca_gpu_dmabuf_fd", "doca_umem_gpu_create"}
# These run once no kernel does, which may be in an unrelated call. So they warn.
WAIT_FOR_KERNELS = {
    *("doca_gpu_mem_free", "doca_uar_destroy", "doca_verbs_cc_group_destroy", "doca_gpu_destroy"),
    *("doca_dev_close", "doca_verbs_pd_destroy", "doca_verbs_context_destroy"),
}


@dataclass
class Life:
    raised: dict = field(default_factory=dict)  # messages, by stage
    warned: str = ""
    unraisable: list = field(default_factory=list)
    backend: str = ""
    descriptors: int = 0


def live(config, failing, fail):
    """Goes through every stage, with the stand-in's knob set to `fail` from the stage `failing` on.
    After a failure it tries the stage once more, as a user would."""
    life, held = Life(), {}
    backend = "doca_sdk" if failing == "open" else "auto"

    def connect():
        if "connect" in life.raised:
            held["queue"].reset()
        held["queue"].connect(held["queue"].address)

    stages = {
        "open": lambda: held.update(dev=gpunetio.open("rdma", executor="cpu", backend=backend, backends=config)),
        "register": lambda: held.update(buffer=held["dev"].alloc(4096)),
        "queue": lambda: held.update(queue=held["dev"].queue(16), left_open=held["dev"].queue(16)),
        "connect": connect,
        "reset": lambda: held["queue"].reset(),
        "close_queue": lambda: held["queue"].close(),
        "close": lambda: held["dev"].close(),
    }
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        mock.patch.object(sys, "unraisablehook", lambda event: life.unraisable.append(str(event.exc_value))),
    ):
        for name in STAGES:
            if name == failing:
                os.environ["STAND_IN_FAIL"] = str(fail)
            mark(name)
            try:
                stages[name]()
            except gpunetio.Error as error:
                life.raised[name] = str(error)
            if name in life.raised:
                if name == "open":
                    break
                stages[name]()
            life.backend = held["dev"].info.backend
        mark("end")
        held.clear()
        gc.collect(0)
    life.warned, life.descriptors = " ".join(str(one.message) for one in caught), len(descriptors())
    return life


def mark(stage):
    with open(os.environ["STAND_IN_LOG"], "a") as log:
        log.write(f'{{"call": "stage", "stage": "{stage}"}}\n')


def calls_by_stage(lab):
    """The lines of the calls that return a status."""
    stages = {}
    for line in lab.sdk.log():
        if line["call"] == "stage":
            lines = stages[line["stage"]] = []
        elif "getter" not in line:
            lines.append(line)
    return stages


def sweep(lab, config, stages, key):
    """Of the calls for which `key(stage, number, function)` is the same, it fails only the first."""

    def run(stage=None, fail=0):
        lab.sdk.log_path.unlink(missing_ok=True)
        lab.double.log_path.unlink(missing_ok=True)
        # The knob takes another value first, which restarts its count.
        return lab.call(live, {"doca_sdk": config}, stage, fail, STAND_IN_FAIL="")

    run()  # whatever a process loads once
    healthy, calls = run(), calls_by_stage(lab)
    assert (healthy.raised, healthy.backend, calls["end"]) == ({}, "doca_sdk", [])
    tried = {}
    for stage in stages:
        for number, call in enumerate((line["call"] for line in calls[stage]), 1):
            if key(stage, number, call) in tried:
                continue
            tried[key(stage, number, call)] = call
            life, where = run(stage, number), f"{call}, call {number} of {stage}"
            after = calls_by_stage(lab)
            assert [line["call"] for line in after[stage] if line["error"]] == [call], where
            assert (lab.faults(), life.unraisable, life.descriptors) == ([], [], healthy.descriptors), where
            assert after["end"] == [], f"{where}: closing left objects to the garbage collector"
            assert life.backend == ("" if "open" in life.raised else "doca_sdk"), where
            words = f"{call} failed with DOCA_ERROR_DRIVER: {DESCRIPTIONS['DOCA_ERROR_DRIVER']}"
            if call in WAIT_FOR_KERNELS:
                assert (life.raised, words in life.warned) == ({}, True), where
            elif life.raised or not (stage == "open" or call in HAVE_A_SECOND_WAY):  # opening tries other rings
                assert (list(life.raised), words in life.raised.get(stage, "")) == ([stage], True), where
    return set(tried.values())


def test_each_function_fails_once_after_the_device_is_open(lab):
    tried = sweep(lab, {}, STAGES[1:], lambda stage, number, function: function)
    assert {
        "doca_umem_create",
        "doca_verbs_qp_create",
        "doca_verbs_ah_attr_create",
        "doca_verbs_context_destroy",
    } <= tried


@pytest.mark.thorough
def test_each_function_fails_in_each_stage_on_a_gpu(lab):
    """WHOLE_SUITE=1 also fails a function's later calls in a stage."""
    lab.machine(having=[gpu])
    whole = os.environ.get("WHOLE_SUITE") == "1"
    tried = sweep(lab, EVERYTHING, STAGES, lambda stage, number, function: (stage, number if whole else function))
    declared = "".join([*declarations.REQUIRED.values(), *declarations.OPTIONAL.values()])
    in_other_tests = {"doca_umem_create", "doca_verbs_ah_attr_set_udp_sport", "doca_verbs_qp_query"}
    untried = in_other_tests | {"doca_verbs_qp_attr_get_current_state"}  # which gives no status
    assert set(re.findall(r"\bint (doca_\w+)\(", declared)) - untried == tried


def test_each_function_of_a_connection_on_roce_fails(lab):
    lab.machine({"mlx5_0": [roce("10.0.0.1")]})
    tried = sweep(lab, {}, ["connect"], lambda stage, number, function: "_ah_" in function and function)
    assert "doca_verbs_ah_attr_set_udp_sport" in tried


def test_a_failure_is_still_found_if_asking_for_the_qp_s_state_fails(lab):
    lab.machine(having=[gpu], sdk={"fail": "doca_verbs_qp_query"})
    assert "remote access" in lab.open(fail_a_post_beside_a_kernel).result[0]


def one_queue(dev):
    queue = dev.queue(16)
    queue.connect(queue.address)
    queue.reset()


@pytest.mark.parametrize(("having", "config"), [([], {}), ([gpu], EVERYTHING)], ids=["cpu", "pretend GPU"])
def test_objects_are_destroyed_in_the_reverse_order_of_their_making(lab, having, config):
    lab.machine(having=having)
    lab.open(one_queue, **config)
    alive, kinds = [], set()
    for line in lab.sdk.log():
        kind = line.get("made") or line.get("destroyed")
        if not kind or kind.endswith("_attr"):  # those go as soon as what they describe is made
            continue
        kinds.add(kind)
        if "made" in line:
            alive.append((kind, line["object"]))
        else:
            assert alive.pop() == (kind, line["object"])
    assert kinds >= {"context", "pd", "dev", "uar", "umem", "cq", "qp"}
    assert ({"gpu", "gpu_memory", "cc_group"} <= kinds) == bool(having)

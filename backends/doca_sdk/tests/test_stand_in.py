"""The stand-in is strict, and its folders are what they claim to be. Otherwise passing on it would show nothing."""

import subprocess
import sys
from pathlib import Path

import pytest

from . import by_hand

IN_USE, INVALID_VALUE, BAD_STATE, DRIVER = 3, 6, 18, 21


def test_the_sequence_of_the_samples_connects_a_queue(lab):
    assert lab.call(by_hand.connect, {}) is None
    assert [line["state"] for line in lab.double.log("modify_qp")] == [1, 2, 3]
    assert lab.attributes()["path_mtu"] == 5  # the SDK's 4


@pytest.mark.parametrize(
    ("mistakes", "call", "error", "words"),
    [
        ({"uar_type": 3}, "uar_create", INVALID_VALUE, "no such type"),
        ({"misalignment": 64}, "umem_create", INVALID_VALUE, "starts on a page"),
        ({"size": 520}, "umem_create", INVALID_VALUE, "whole pages"),
        ({"access": 14}, "umem_create", INVALID_VALUE, "able to write"),
        ({"last_byte": 0}, "verbs_cq_create", INVALID_VALUE, "0xf1"),
        ({"cq_size": 7}, "verbs_cq_create", INVALID_VALUE, "power of two"),
        ({"cq_size": 64}, "verbs_cq_create", INVALID_VALUE, "too small"),  # no room for the record
        ({"external_datapath_en": 0}, "verbs_cq_create", INVALID_VALUE, "external data path"),
        ({"sq_wr": 64}, "verbs_qp_create", INVALID_VALUE, "too small"),
        ({"rq_wr": 2}, "verbs_qp_create", INVALID_VALUE, "misaligned"),
        ({"pd": None}, "verbs_qp_create", INVALID_VALUE, "pd was never set"),
        ({"qp_type": 2}, "verbs_qp_init_attr_set_qp_type", INVALID_VALUE, "at most 1"),  # the RC of verbs
        ({"path_mtu": 5}, "verbs_qp_attr_set_path_mtu", INVALID_VALUE, "at most 4"),  # the 4096 of verbs
        ({"to_init": 0x0037}, "verbs_qp_modify", INVALID_VALUE, "wrong mask"),
        ({"to_rtr": 0x045A8}, "verbs_qp_modify", INVALID_VALUE, "wrong mask"),
        ({"to_rts": 0x13A24}, "verbs_qp_modify", INVALID_VALUE, "wrong mask"),
        ({"to_init": 0}, "verbs_qp_modify", BAD_STATE, "no move between"),
        ({"rq_psn": None}, "verbs_qp_modify", INVALID_VALUE, "rq_psn was never set"),
        ({"addr_type": 0}, "verbs_qp_modify", INVALID_VALUE, "not the link's"),
        ({"addr_type": 2}, "verbs_qp_modify", INVALID_VALUE, "gid_prefix was never set"),
        ({"after": "verbs_cq_create", "misuse": "verbs_cq_destroy"}, "verbs_cq_destroy", IN_USE, "a qp still uses"),
        ({"after": "umem_create", "misuse": "umem_destroy"}, "umem_destroy", IN_USE, "a qp still uses"),
        ({"after": "uar_create", "misuse": "uar_destroy"}, "uar_destroy", IN_USE, "a cq still uses"),
        ({"after": "verbs_pd_create", "misuse": "verbs_pd_destroy"}, "verbs_pd_destroy", IN_USE, "a dev still uses"),
        ({"after": "verbs_pd_create", "misuse": "dev_close"}, "dev_close", INVALID_VALUE, "not a live dev"),
    ],
)
def test_a_mistake_is_refused_and_logged(lab, mistakes, call, error, words):
    assert lab.call(by_hand.connect, mistakes) == (call, error)
    (violation,) = lab.sdk.violations()
    assert violation.startswith(f"doca_{call}: ")
    assert words in violation
    assert lab.sdk.leaks() == lab.double.leaks() == []
    lab.machine()


def test_a_leak_and_a_second_destroy_are_seen(lab):
    handle = lab.call(by_hand.leak)
    assert [line["made"] for line in lab.sdk.leaks()] == ["qp_attr"]
    assert lab.call(by_hand.destroy, handle) is None
    assert lab.faults() == []
    assert lab.call(by_hand.destroy, handle) == ("verbs_qp_attr_destroy", INVALID_VALUE)
    lab.machine()


def test_with_no_record_the_doorbell_says_how_far_and_a_late_one_is_ignored(lab):
    assert lab.call(by_hand.ring_with_no_record, 3, 1, 7) == [3, 3, 7]
    assert not lab.double.log("queue_error")


@pytest.mark.parametrize(("fail", "call"), [(2, "verbs_pd_create"), ("doca_umem_create:3", "umem_create")])
def test_the_chosen_call_fails(lab, fail, call):
    lab.machine(sdk={"fail": fail})
    assert lab.call(by_hand.connect, {}) == (call, DRIVER)
    assert len(lab.sdk.log("doca_umem_create")) == (3 if call == "umem_create" else 0)


@pytest.mark.parametrize(
    ("shape", "loaded", "outcome"),
    [
        ({"version": "3.1.0105"}, "common verbs gpunetio", "3.1.0105"),
        ({}, "verbs", "libdoca_common.so.2: cannot open"),
        ({}, "common gpunetio", "libdoca_verbs.so.2: cannot open"),
        ({}, "common", "undefined symbol: doca_verbs_pd_create"),
        ({"without": ["doca_verbs_pd_create"]}, "common verbs", "undefined symbol: doca_verbs_pd_create"),
        ({"without_library": "libdoca_verbs"}, "common verbs", "libdoca_verbs.so.2: cannot open"),
        ({"missing_dependency": "libdoca_verbs"}, "common verbs", "libabsent.so.2: cannot open"),
    ],
)
def test_the_loader_finds_what_the_folder_was_given(stand_in, shape, loaded, outcome):
    program = f"""
import ctypes
for name in {loaded.split()}:
    sdk = ctypes.CDLL(f"{stand_in(**shape).path}/libdoca_{{name}}.so.2")
sdk.doca_verbs_pd_create
sdk.doca_version_runtime.restype = ctypes.c_char_p
print(sdk.doca_version_runtime())
"""
    done = subprocess.run([sys.executable, "-S", "-c", program], capture_output=True, text=True, timeout=60)
    assert outcome in (done.stdout or done.stderr.splitlines()[-1])


@pytest.mark.parametrize(("work", "status"), [("connect({})", 0), ("connect({'access': 0})", 1), ("leak()", 1)])
def test_the_runner_fails_on_a_violation_or_a_leak(needs_double, work, status):
    here = Path(__file__).parent
    command = [sys.executable, here / "stand_in/run.py", sys.executable, "-c", f"import by_hand; by_hand.{work}"]
    done = subprocess.run(command, cwd=here, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("stand-in SDK: ")) == (status, status), done.stderr

"""--listen and --connect with another backend at each end, on the card's double and the SDK's stand-in."""

import os

import pytest
from backends.verbs_open.tests.double import Double
from conformance.tests.two_hosts import COMMAND, CROSSING, agreed_report, covered, run_both

SUBSET = "both_ends_put get_returns_what fetch_add_gives too_long_for_its read_only_buffer same_handles_connect"
CHOSEN = "" if os.environ.get("WHOLE_SUITE") == "1" else " or ".join(SUBSET.split())


@pytest.mark.timeout(1800)
@pytest.mark.thorough
def test_the_suite_passes_from_either_backend_to_the_other(tmp_path, stand_in):
    double, sdk = Double(tmp_path), stand_in()
    connector = [*COMMAND, "--backend", "verbs_open", "-m", "not large", "-k", CHOSEN]
    variables = double.env | sdk.env
    ends = run_both([*COMMAND, "--backend", "doca_sdk"], connector, tmp_path, variables=variables, seconds=1700)
    report = agreed_report(*ends)
    assert [(end["backend"], end["driver"]) for end in report["ends"].values()] == [
        ("verbs_open", "mlx5"),
        ("doca_sdk", "mlx5"),
    ]
    for direction in CROSSING:
        assert covered(report, direction) >= {"get", "atomics", "send", 4, 6}
    assert sdk.log("doca_verbs_qp_modify")
    assert sdk.violations() == double.log("stray_doorbell") == []

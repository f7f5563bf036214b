"""Many small puts and gets, which share writes on a software provider."""

import json
from pathlib import Path

import pytest
from backends.libfabric.tests.installed import succeeds

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SCENES = Path(__file__).with_name("page_scenes.py")


@pytest.mark.parametrize("scene", ["pages_share_writes", "each_write_shows_at_its_target"])
def test_the_provider_s_counts(libfabric_python, shim, scene):
    succeeds(libfabric_python, SCENES, scene, shim)


@pytest.mark.parametrize(
    "scene",
    [
        "any_mixture tcp",
        pytest.param("any_mixture net", marks=pytest.mark.thorough),
        "a_signal_follows_its_pages",
        "closing_the_destination put",
        "closing_the_destination get",
        "a_killed_peer put",
        "a_killed_peer get",
    ],
)
def test_scene(libfabric_python, scene):
    succeeds(libfabric_python, SCENES, *scene.split())


def test_the_benchmark_gives_each_verb_idle_and_busy(libfabric_python):
    report = json.loads(succeeds(libfabric_python, "-m", "gpunetio", "bench", "libfabric-pages", "--quick", "--json"))
    rows = report["benchmarks"][0]["rows"]
    assert [row["series"] for row in rows] == ["put, idle", "get, idle", "put, busy", "get, busy"]
    assert all(row["value"] > 0 and row["baseline"] > 0 for row in rows)

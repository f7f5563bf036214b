"""The conformance suite's eth tests, on each driver. The double stands in for a ConnectX."""

import json
import os
import subprocess
import sys

import pytest
from backends.verbs_open.tests import double

import gpunetio
from gpunetio_conformance.eth import wires
from gpunetio_conformance.verdict import ETH_GUARANTEES
from gpunetio_eth.private_network import FAR, NEAR, ip

pytestmark = pytest.mark.timeout(600)

NO_CARD = ["Strict: software stood in for a NIC"]


@pytest.fixture
def suite(tmp_path):
    """Runs it, checks that every guarantee was tested on that driver, and returns the tests that passed."""

    def run(driver, *arguments, objections=(), **variables):
        path = tmp_path / "report.json"
        command = [sys.executable, "-m", "gpunetio_conformance", "--family", "eth", "--report", path, *arguments]
        environment = os.environ | {"GPUNETIO_BACKENDS__ETH__DRIVER": driver} | variables
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=550)
        assert done.returncode == bool(objections), done.stdout[-20_000:] + done.stderr
        report = json.loads(path.read_text())
        assert [one.partition(",")[0] for one in report["objections"]] == list(objections), done.stdout[-20_000:]
        assert (report["family"], report["ends"]["near"]["driver"]) == ("eth", driver)
        passed = [test for test in report["tests"] if test["outcome"] == "passed"]
        assert {number for test in passed for number in test["guarantees"]} == set(ETH_GUARANTEES)
        assert len(passed) > 60
        return {test["name"].partition("::")[2] for test in passed}

    return run


@pytest.mark.slow
def test_the_suite_passes_on_capture_files(suite):
    assert "test_a_file_waits_for_the_kernel_and_never_drops" in suite("pcap")


@pytest.mark.slow
@pytest.mark.parametrize("url", ["udp://127.0.0.1", pytest.param("udp://[::1]", marks=pytest.mark.thorough)])
def test_the_suite_passes_on_sockets(suite, network, url):
    ip("route add 224.0.0.0/4 dev lo")
    passed = suite("udp", "--strict", "--source", url, objections=NO_CARD)
    assert ("test_each_group_on_a_port_has_its_receiver" in passed) == ("127" in url)


@pytest.mark.slow
@pytest.mark.parametrize(("queues", "mtu"), [(1, 1500), pytest.param(4, 3000, marks=pytest.mark.thorough)])
def test_the_suite_passes_on_af_xdp(suite, make_network, queues, mtu):
    make_network(queues=queues, mtu=mtu)
    assert "test_many_flows_all_arrive_and_each_keeps_its_order" in suite(
        "xdp", "--strict", "--source", NEAR, "--peer", FAR, objections=NO_CARD
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"timing": "card"}, marks=pytest.mark.thorough),
        pytest.param({"doorbell": "cpu"}, marks=pytest.mark.thorough),
        pytest.param({"queues": "verbs"}, marks=pytest.mark.thorough),
        pytest.param({"rings": "gpu"}, marks=pytest.mark.gpu),
        pytest.param({"rings": "gpu", "timing": "card"}, marks=[pytest.mark.gpu, pytest.mark.thorough]),
    ],
    ids=lambda settings: "-".join(settings.values()) or "default",
)
def test_the_suite_passes_on_mlx5(suite, make_network, missing_tool, tmp_path, settings):
    if remedy := double.missing():
        missing_tool(remedy)
    make_network(mtu=9000)
    waits = "timing" in settings
    card = double.Double(tmp_path, {"mlx5_0": [double.roce(interface=NEAR)]}, real_time=waits, wait_on_time=waits)
    variables = {f"GPUNETIO_BACKENDS__ETH__MLX5__{name.upper()}": value for name, value in settings.items()}
    if "rings" in settings:
        variables["GPUNETIO_EXECUTOR"] = "cuda"
    passed = suite("mlx5", "--strict", "--source", NEAR, "--peer", FAR, **card.env, **variables)
    assert "test_a_card_stamps_a_packet_when_it_arrives_and_not_when_it_is_taken" in passed
    assert not card.log("stray_doorbell")
    assert not [line for line in card.leaks() if line["event"] == "close"]  # the suite kills some processes


@pytest.mark.parametrize("host", ["198.18.0.1", "239.1.2.3", "0.0.0.0", "255.255.255.255", "[ff02::1%near]"])
def test_the_suite_sends_only_to_an_address_of_this_host(network, host):
    ip(f"route add default dev {NEAR}")
    with pytest.raises(gpunetio.UsageError, match="one address of this host"):
        wires.connect(f"udp://{host}", None)


def test_the_suite_uses_no_multicast_beside_a_route_that_leaves_the_host(network):
    ip("route add 224.0.0.0/4 dev lo", f"route add default dev {NEAR}")
    with wires.connect("udp://127.0.0.1", None) as wire:
        assert wire.traits == {"live"}

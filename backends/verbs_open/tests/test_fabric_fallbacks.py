"""With a card that cannot be used, `auto` moves on and warns, and a named driver raises the cause and remedy."""

import functools
import re
import resource
from unittest import mock

import pytest

import gpunetio

from .cards import another_vendor, gpu, transfer, without
from .double import Port

ONE_PORT = {"mlx5_0": [Port()]}
LIMIT = 64 << 10


def low_limit():
    """The real limit would not bind root, nor the double, whose own knob does the refusing."""
    return mock.patch.object(resource, "getrlimit", {resource.RLIMIT_MEMLOCK: (LIMIT, LIMIT)}.get)


FAULTS = {
    "no libibverbs": (ONE_PORT, {"having": [functools.partial(without, "verbs")]}, r"libibverbs\.so\.1.*apt install"),
    "port down": ({"mlx5_0": [Port(state="down")]}, {}, "port is down. Check its cable and the subnet manager"),
    "no subnet manager": ({"mlx5_0": [Port(state="init")]}, {}, "port is initialising.*subnet manager"),
    "link down": ({"mlx5_0": [Port("ethernet", state="down")]}, {}, "port is down. Check its cable and `ip link`"),
    "no permission": (ONE_PORT, {"permitted": False}, "missing or forbidden. Check access to /dev/infiniband"),
    "no locked memory": (ONE_PORT, {"having": [low_limit], "memory_limit": 0}, "limit is 65,536 bytes.*ulimit -l"),
    "no doorbell page": (
        ONE_PORT,
        {"having": [low_limit], "doorbell_pages": 0},
        "doorbell page, failed: Operation not permitted. Check access to /dev/infiniband",
    ),
}


@pytest.mark.parametrize(("devices", "conditions", "message"), FAULTS.values(), ids=FAULTS)
def test_an_unusable_card_is_passed_over_aloud_unless_a_driver_is_named(lab, devices, conditions, message):
    lab.machine(devices, **conditions)
    opened = lab.open()
    assert opened.driver == "soft"
    assert re.search(f"better hardware is present:\n.*mlx5 on mlx5_0.*{message}", opened.warnings)
    for driver in ("mlx5", "proxy"):
        with pytest.raises(gpunetio.Unavailable, match=f"{driver} on mlx5_0.*{message}"):
            lab.open(driver=driver)
    with pytest.raises(gpunetio.Unavailable, match=message):
        lab.open(nic="mlx5_0")


def test_naming_soft_opens_no_card_and_does_not_warn(lab):
    opened = lab.open(driver="soft")
    assert (opened.driver, opened.warnings, lab.double.log()) == ("soft", "", [])


def test_a_card_that_libibverbs_has_no_provider_for_warns(lab):
    lab.machine({})
    lab.sysfs.write("class/infiniband/bnxt_re0/node_type", "1: CA")
    assert re.search("Linux has bnxt_re0, but libibverbs does not offer it. Install its provider", lab.open().warnings)


@pytest.mark.parametrize("nic", ["mlx5_7", "mlx5_0:2", "mlx5_0:", "eth0"])
def test_an_unknown_nic_is_refused_with_the_known_ones(lab, nic):
    with pytest.raises(gpunetio.Unavailable, match=f"on mlx5_0.*not the NIC named, '{nic}'.*gpunetio info"):
        lab.open(nic=nic)


@pytest.mark.parametrize(
    ("having", "reason"),
    [([another_vendor], "no ConnectX or BlueField"), ([functools.partial(without, "mlx5")], "libmlx5.so.1")],
    ids=["with libmlx5", "without libmlx5"],
)
def test_another_vendors_card_takes_the_proxy_and_says_why(lab, having, reason):
    lab.machine({"bnxt_re0": [Port("ethernet")]}, having=having)
    opened = lab.open(transfer)
    assert (opened.driver, opened.result, opened.warnings) == ("proxy", True, "")
    assert reason in opened.reasons["verbs_open/mlx5 on bnxt_re0:1"]
    with pytest.raises(gpunetio.Unavailable, match=reason):
        lab.open(driver="mlx5")


def test_a_connectx_without_libmlx5_takes_the_proxy_and_warns(lab):
    lab.machine(having=[functools.partial(without, "mlx5")])
    opened = lab.open()
    assert opened.driver == "proxy"
    assert re.search(r"libmlx5\.so\.1.*apt install ibverbs-providers", opened.warnings)
    with pytest.raises(gpunetio.Unavailable, match=r"libmlx5\.so\.1"):
        lab.open(driver="mlx5")


def allocate_a_megabyte(dev):
    with pytest.raises(gpunetio.Unavailable) as raised:
        dev.alloc(1 << 20)
    return str(raised.value), dev.alloc(8).nbytes


def test_passing_the_locked_memory_limit_gives_the_limit_the_size_and_the_remedy(lab):
    lab.machine(having=[low_limit], memory_limit=LIMIT)
    message, afterwards = lab.open(allocate_a_megabyte).result
    assert re.search("1,048,576 bytes.*limit is 65,536 bytes.*ulimit -l unlimited", message)
    assert afterwards == 8


def test_a_doorbell_that_the_gpu_may_not_map_is_rung_by_the_cpu(lab):
    lab.machine(having=[functools.partial(gpu, maps_registers=False)])
    opened = lab.open(transfer)
    assert (opened.driver, opened.details["doorbell"], opened.details["rings"]) == ("mlx5", "cpu", "gpu")
    assert opened.result
    assert "gpu_doorbell" not in opened.capabilities
    assert re.search("a host thread will.*PeerMappingOverride", opened.warnings)
    for doorbell in ("regular", "blueflame"):
        with pytest.raises(gpunetio.Unavailable, match=r"doorbell page cannot be mapped.*driver = 'proxy'"):
            lab.open(doorbell=doorbell)

"""`gpunetio doctor` on the ConnectX double."""

import functools
from unittest import mock

import pytest

from gpunetio.backend import Finding
from gpunetio.cli import _doctor as doctor

from .cards import gpu, without
from .double import Port, roce
from .machines import BESIDE_THE_GPU, FAR_HOST_BRIDGE, GPU_SLOT, SWITCH, firmware_tool, ordering_row

OTHER_BACKENDS = ("DOCA SDK", "eth ", "capture files", "peer access", "cuFile")
SETTING = "GPUNETIO_BACKENDS__VERBS_OPEN__"


def examine(lab, *, healthy=True, **variables):
    """Each check's findings as one text, which starts with the first one's level."""
    status, findings = lab.doctor(**variables)
    assert status == (0 if healthy else 1), findings
    assert [one for one in findings if one.level != "ok" and not one.remedy] == []
    texts = {}
    for one in (one for one in findings if not one.check.startswith(OTHER_BACKENDS)):
        texts[one.check] = f"{texts.get(one.check, '')}{one.level}: {one.detail} {one.remedy}".strip()
    return texts


def test_a_machine_with_no_card_gets_one_line_and_is_healthy(lab):
    lab.machine({})
    found = examine(lab)
    assert list(found) == ["executor", "cards", "network", "transfer"]
    assert found["cards"].startswith("ok: There is no RDMA NIC")


def test_a_sound_machine_passes_every_check(lab, tmp_path):
    lab.machine(slots={"mlx5_0": (BESIDE_THE_GPU, 0)}, having=[gpu])
    lab.sysfs.pci(GPU_SLOT, resource="0x0000100000000000 0x0000101fffffffff 0x000000000014220c")
    for port in ("0000:02:08.0", "0000:02:10.0"):
        lab.sysfs.write(f"devices/{SWITCH}/{port}/config", bytes(4096))
    found = examine(lab, PATH=firmware_tool(tmp_path, ordering_row("per_mkey(0)", "per_mkey(0)")))
    assert found.pop("locked memory")  # this machine's own
    assert {text.partition(":")[0] for text in found.values()} == {"ok"}, found
    checks = "executor,libraries,permissions,ports,GID,MTU,doorbell,GPU memory,write ordering,topology,BAR1,IOMMU,ACS"
    assert ",".join(found) == f"{checks},transfer"
    assert "by dma-buf" in found["GPU memory"]
    assert "Kernels ring mlx5_0:1 themselves" in found["doorbell"]
    assert "1,048,576 bytes intact through verbs_open, driver mlx5" in found["transfer"]


def test_firmware_that_relaxes_every_write_makes_the_machine_unhealthy(lab, tmp_path):
    lab.machine(slots={"mlx5_0": (BESIDE_THE_GPU, 0)})
    path = firmware_tool(tmp_path, ordering_row("force_relax(1)", "force_relax(1)"))
    assert examine(lab, healthy=False, PATH=path)["write ordering"].startswith("failure: The firmware of mlx5_0")


def test_a_missing_library_does_not_stop_the_other_checks(lab):
    lab.machine(having=[functools.partial(without, "verbs"), gpu])
    found = examine(lab)
    assert found["libraries"].startswith("warning: For mlx5_0: libibverbs.so.1")
    assert {"permissions", "locked memory", "topology", "BAR1"} <= found.keys()


def test_a_port_that_is_down_warns_and_fails_a_named_driver(lab):
    lab.machine({"mlx5_0": [Port(state="init"), Port("ethernet", state="down")]})
    expected = "warning: mlx5_0:1 (InfiniBand) is initialising; mlx5_0:2 (RoCE) is down."
    assert examine(lab)["ports"].startswith(expected)
    assert "subnet manager" in examine(lab, healthy=False, **{f"{SETTING}DRIVER": "mlx5"})["transfer"]


def test_a_card_that_cannot_be_opened_is_named(lab):
    lab.machine(permitted=False)
    assert "file of mlx5_0 is missing or forbidden" in examine(lab)["ports"]


@pytest.mark.parametrize(
    ("port", "config", "check", "expected"),
    [
        (roce("10.0.0.1"), {}, "GID", "ok: mlx5_0:1 uses 10.0.0.1 (index 3, roce_v2)"),
        (roce(), {}, "GID", "link-local: no router forwards it. Give lo an IP address"),
        (roce("10.0.0.1"), {"GID_INDEX": "2"}, "GID", "no RoCE v2 peer answers"),
        (roce("10.0.0.1"), {"GID_INDEX": "4"}, "fabric", "warning: mlx5_0:1: The config names GID index 4"),
        (roce("10.0.0.1"), {}, "MTU", "warning: mlx5_0:1 sends packets of up to 1024 bytes, on lo, whose MTU is 1500"),
        (Port(mtu=2048), {}, "MTU", "Have the subnet manager allow 4096"),
        (Port(), {"MTU": "1024"}, "MTU", "ok: mlx5_0:1 sends packets of up to 1024 bytes. The config lowers it"),
        (Port(), {"DOORBELL": "cpu"}, "doorbell", "ok: A CPU thread rings mlx5_0:1, as the config asks"),
        (Port(), {"DRIVER": "proxy"}, "doorbell", "ok: The proxy's thread posts"),
        (Port(), {"DRIVER": "soft"}, "cards", "ok: Not checked"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_findings_follow_the_port_and_the_config(lab, port, config, check, expected):
    lab.machine({"mlx5_0": [port]})
    lab.sysfs.write("class/net/lo/mtu", 1500)
    assert expected in examine(lab, **{SETTING + key: value for key, value in config.items()})[check]


def test_a_doorbell_that_cannot_be_mapped_warns(lab):
    lab.machine(having=[functools.partial(gpu, maps_registers=False)])
    found = examine(lab)["doorbell"]
    assert found.startswith("warning: A CPU thread rings mlx5_0:1")
    assert found.endswith("Set PeerMappingOverride.")


def test_gpu_memory_that_the_card_cannot_reach_warns_with_both_reasons(lab):
    lab.machine(having=[functools.partial(gpu, pinnable=False), no_transfer], dmabuf=False)
    found = examine(lab)["GPU memory"]
    assert found.startswith("warning: Buffers on mlx5_0:1 will be in host memory")
    assert [text for text in ("By dma-buf", "By peer memory", "nvidia-peermem") if text not in found] == []


def no_transfer():
    """No kernel can run on a stand-in GPU whose memory is out of reach."""
    return mock.patch.object(doctor, "_transfer", return_value=Finding("transfer", "ok", "None."))


def test_the_card_that_would_be_used_is_the_one_judged(lab):
    slots = {"mlx5_0": (FAR_HOST_BRIDGE, 1), "mlx5_1": (BESIDE_THE_GPU, 0)}
    lab.machine({name: [Port()] for name in slots}, slots=slots, having=[gpu])
    assert examine(lab)["topology"].startswith("ok")
    named = examine(lab, GPUNETIO_RDMA__NIC="mlx5_0:1")
    assert "through mlx5_0 will be slow" in named["topology"]
    assert "mlx5_1" not in named["ports"]
    lab.double.set_state("down", "mlx5_1")
    assert "through mlx5_0 will be slow" in examine(lab)["topology"]


def test_an_unknown_nic_is_told_the_known_ones(lab):
    assert "Name one of mlx5_0." in examine(lab, healthy=False, GPUNETIO_RDMA__NIC="mlx5_9")["cards"]

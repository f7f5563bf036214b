"""The checks that only read files, on made-up machines."""

import os
import resource
import struct

import pytest

from gpunetio_verbs_open.doctor import files, firmware, host, pcie

from .machines import (
    BESIDE_THE_GPU,
    FAR_HOST_BRIDGE,
    GPU,
    GPU_SLOT,
    OTHER_ROOT_PORT,
    SWITCH,
    Sysfs,
    Tree,
    firmware_tool,
    ordering_row,
)

UNLIMITED = resource.RLIM_INFINITY
GPU_PORT, NIC_PORT = f"{SWITCH}/0000:02:10.0", f"{SWITCH}/0000:02:08.0"


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PROC", tmp_path / "proc")
    monkeypatch.setattr(files, "DEV", tmp_path / "dev")
    return Tree(tmp_path)


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    monkeypatch.setenv("SYSFS_PATH", str(tmp_path / "sys"))
    sysfs = Sysfs(tmp_path / "sys")
    sysfs.pci(GPU_SLOT)
    sysfs.nic("mlx5_0", BESIDE_THE_GPU)
    return sysfs


def expect(finding, level, *words):
    assert finding.level == level, finding
    assert bool(finding.remedy) == (level != "ok")
    assert [word for word in words if word not in f"{finding.detail} {finding.remedy}"] == [], finding


def test_a_card_with_no_rdma_driver_is_told_from_no_card(sysfs):
    sysfs.pci(NIC_PORT, vendor="0x15b3", **{"class": "0x060400"})  # some cards have a switch of their own
    expect(host.no_nic(), "ok", "no RDMA NIC")
    sysfs.pci(OTHER_ROOT_PORT, vendor="0x15b3", **{"class": "0x020700"})
    expect(host.no_nic(), "warning", "at 0000:17:00.0,", "modprobe mlx5_ib")


def test_each_step_to_a_usable_device_file_has_its_own_remedy(sysfs, root, monkeypatch):
    expect(*host.permissions(["mlx5_0"]), "warning", "mlx5_0", "modprobe ib_uverbs")
    sysfs.write("class/infiniband_verbs/uverbs3/ibdev", "mlx5_0")
    expect(*host.permissions(["mlx5_0"]), "warning", "infiniband/uverbs3", "--device /dev/infiniband")
    root.write("dev/infiniband/uverbs3")
    expect(*host.permissions(["mlx5_0"]), "ok")
    monkeypatch.setattr(os, "access", lambda file, mode: not mode & os.W_OK)  # no mode would stop root
    expect(*host.permissions(["mlx5_0"]), "warning", "may not read and write mlx5_0", "0666")


def test_cards_with_one_fault_share_a_finding(sysfs, root):
    for number in range(3):
        sysfs.write(f"class/infiniband_verbs/uverbs{number}/ibdev", f"mlx5_{number}")
    root.write("dev/infiniband/uverbs1")
    (finding,) = host.permissions(["mlx5_0", "mlx5_1", "mlx5_2"])
    expect(finding, "warning", "mlx5_0", "mlx5_2")
    assert "mlx5_1" not in finding.detail


@pytest.mark.parametrize(
    ("limits", "capabilities", "users", "expected"),
    [
        ((UNLIMITED, UNLIMITED), 0, "0 0 4294967295", ("ok", "no limit")),
        ((65536, UNLIMITED), 0, "0 0 4294967295", ("warning", "64 KiB", "ulimit -l unlimited")),
        ((8 << 20, 8 << 20), 0xA80425FB, "0 0 4294967295", ("warning", "8 MiB", "limits.conf", "--ulimit memlock=-1")),
        ((65536, 65536), 1 << 14, "    0   0   4294967295", ("ok", "CAP_IPC_LOCK")),
        ((65536, 65536), 1 << 14, "0 1000 1", ("warning", "64 KiB")),
    ],
    ids=["unlimited", "soft limit", "Docker's defaults", "privileged", "rootless container"],
)
def test_a_locked_memory_limit_warns_if_it_binds(root, monkeypatch, limits, capabilities, users, expected):
    monkeypatch.setattr(resource, "getrlimit", {resource.RLIMIT_MEMLOCK: limits}.get)
    root.write("proc/self/status", f"CapPrm:\t000001ffffffffff\nCapEff:\t{capabilities:016x}\nSeccomp:\t0")
    root.write("proc/self/uid_map", users)
    expect(host.locked_memory(), *expected)


def test_every_path_is_listed_and_a_slow_one_warns_only_if_taken(sysfs):
    sysfs.nic("mlx5_1", FAR_HOST_BRIDGE, 1)
    sysfs.nic("mlx5_2", BESIDE_THE_GPU[:-1] + "1")
    cards = ["mlx5_1", "mlx5_0", "mlx5_2"]
    listed = "mlx5_0, mlx5_2 through one PCIe switch; mlx5_1 across sockets"
    expect(pcie.paths(GPU, cards, "mlx5_0"), "ok", listed)
    expect(pcie.paths(GPU, cards, "mlx5_1"), "warning", listed, "rdma.nic")


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([16 << 20, 256 << 20, 0, 32 << 20, 0, 0, 0, 64 << 30], ("warning", "256 MiB", "Resizable BAR")),
        ([16 << 20, 0, 128 << 30, 0, 32 << 20, 0], ("ok", "128 GiB")),
        ([0] * 6, ("warning", "cannot be read", "nvidia-smi")),
    ],
    ids=["small", "large", "hidden"],
)
def test_bar1_is_the_gpus_largest_region(sysfs, sizes, expected):
    ranges = [(1 << 44, (1 << 44) + size - 1) if size else (0, 0) for size in sizes]
    sysfs.pci(GPU_SLOT, resource="\n".join(f"{start:#018x} {end:#018x} {0x14220C:#018x}" for start, end in ranges))
    expect(pcie.bar1(GPU), *expected)


@pytest.mark.parametrize(
    ("slot", "mode", "expected"),
    [
        (BESIDE_THE_GPU, "identity", ("ok",)),
        (BESIDE_THE_GPU, "DMA-FQ", ("warning", "addresses for mlx5_0", "iommu=pt")),
        (GPU_SLOT, "DMA", ("warning", "addresses for the GPU", "iommu=pt")),
        (BESIDE_THE_GPU, None, ("warning", "mlx5_0 cannot be read", "dmesg")),
    ],
)
def test_an_iommu_that_translates_warns(sysfs, slot, mode, expected):
    expect(pcie.iommu(GPU, "mlx5_0"), "ok")
    sysfs.link(f"devices/{slot}/iommu_group", "kernel/iommu_groups/7")
    if mode:
        sysfs.write("kernel/iommu_groups/7/type", mode)
    expect(pcie.iommu(GPU, "mlx5_0"), *expected)


def test_a_gpu_that_sysfs_hides_is_not_guessed_at(sysfs):
    expect(pcie.bar1("0000:99:00.0"), "warning", "cannot be read")
    expect(pcie.iommu("0000:99:00.0", "mlx5_0"), "warning", "the GPU cannot be read")
    expect(pcie.acs("0000:99:00.0", "mlx5_0"), "ok", "Not checked")


def bridge(control, after_errors=0xF24):
    """A bridge's configuration: the capability for error reporting, which leads to that for ACS."""
    config = bytearray(4096)
    struct.pack_into("<I", config, 0x100, after_errors << 20 | 1 << 16 | 0x01)
    struct.pack_into("<IHH", config, 0xF24, 1 << 16 | 0x0D, 0x7F, control)
    return bytes(config)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (bridge(0x1D), ("warning", "pci=disable_acs_redir=0000:02:08.0", "virtual machine")),
        (bridge(0x00), ("ok", "No switch port")),
        (bridge(0x11), ("ok", "No switch port")),
        (bridge(0x1D, after_errors=0), ("ok", "No switch port")),
        (bridge(0x1D, after_errors=0x100), ("ok", "No switch port")),
        (bridge(0x1D)[:64], ("warning", "Only root", "0000:02:08.0", "lspci")),
    ],
    ids=["on", "off", "no redirect", "absent", "looping list", "not root"],
)
def test_acs_warns_where_it_redirects_below_the_switch(sysfs, config, expected):
    sysfs.write("devices/pci0000:00/0000:00:01.0/config", bridge(0x1D))  # the traffic never gets this far
    sysfs.write(f"devices/{GPU_PORT}/config", bridge(0))
    sysfs.write(f"devices/{NIC_PORT}/config", config)
    expect(pcie.acs(GPU, "mlx5_0"), *expected)


STRICT, RELAXED = "per_mkey(0)", "force_relax(1)"
HOW_TO_CHECK = "Cannot tell", "-d 0000:04:00.0 -e query PCI_WR_ORDERING", "must show per_mkey"


@pytest.mark.parametrize(
    ("script", "level", "words"),
    [
        (ordering_row(STRICT, STRICT), "ok", ["mlx5_0 does not force"]),
        (ordering_row(RELAXED, STRICT), "failure", ["overtake", "-d 0000:04:00.0 set PCI_WR_ORDERING=0", "reboot"]),
        (ordering_row(STRICT, RELAXED), "warning", ["From the next boot"]),
        ('echo "-E- The Device doesn\'t support PCI_WR_ORDERING parameter"; exit 3', "ok", []),
        ("echo '-E- Failed to open the device'; exit 3", "warning", [*HOW_TO_CHECK, "without root"]),
        (f"echo 'PCI_WR_ORDERING {STRICT}'; printf '\\377'", "warning", [*HOW_TO_CHECK, "no current value"]),
        (None, "warning", [*HOW_TO_CHECK, "apt install mstflint"]),
    ],
    ids=["strict", "forced", "next boot", "no such setting", "not root", "unreadable", "no tool"],
)
def test_forced_relaxed_ordering_is_found_or_the_user_is_told_how(sysfs, tmp_path, monkeypatch, script, level, words):
    if script:
        firmware_tool(tmp_path, f'[ "$*" = "-d 0000:04:00.0 -e query PCI_WR_ORDERING" ] && {script}', "mstconfig")
    monkeypatch.setenv("PATH", str(tmp_path))
    expect(*firmware.write_ordering(["mlx5_0"], "mlx5_0"), level, *words)


def test_a_firmware_tool_that_hangs_is_given_up(sysfs, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", firmware_tool(tmp_path, "exec sleep 60"))
    monkeypatch.setattr(firmware, "LONGEST_QUERY", 0.05)
    expect(*firmware.write_ordering(["mlx5_0"], "mlx5_0"), "warning", *HOW_TO_CHECK, "no answer")


def test_relaxed_firmware_on_a_card_that_would_not_be_used_only_warns(sysfs, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", firmware_tool(tmp_path, ordering_row(RELAXED, RELAXED)))
    expect(*firmware.write_ordering(["mlx5_0"], "mlx5_1"), "warning", "overtake")

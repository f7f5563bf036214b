import pytest

from gpunetio_verbs_open.topology import Path, path

from .machines import (
    BESIDE_THE_GPU,
    FAR_HOST_BRIDGE,
    GPU,
    GPU_SLOT,
    OTHER_HOST_BRIDGE,
    OTHER_ROOT_PORT,
    SWITCH,
    Sysfs,
)


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    monkeypatch.setenv("SYSFS_PATH", str(tmp_path))
    sysfs = Sysfs(tmp_path)
    sysfs.pci(GPU_SLOT)
    return sysfs


@pytest.mark.parametrize(
    ("slot", "node", "expected"),
    [
        (BESIDE_THE_GPU, 0, Path.SWITCH),
        (f"{SWITCH}/0000:02:00.0/0000:06:00.0/0000:07:00.0/0000:08:00.1", 0, Path.SWITCHES),
        (OTHER_ROOT_PORT, 0, Path.HOST_BRIDGE),
        (OTHER_HOST_BRIDGE, 0, Path.SOCKET),
        (FAR_HOST_BRIDGE, 1, Path.CROSS_SOCKET),
        (FAR_HOST_BRIDGE, -1, Path.UNKNOWN),
        ("pci0000:00/0000:00:0e.0/pci10000:e0/10000:e0:06.0/10000:e1:00.0", 0, Path.HOST_BRIDGE),
        ("LNXSYSTM:00/ACPI0004:00/VMBUS:00/47505500/pci0101:00/0101:00:00.0", 1, Path.CROSS_SOCKET),
    ],
    ids=["switch", "nested switch", "root port", "host bridge", "socket", "no node", "nested domain", "Hyper-V"],
)
def test_a_cards_slot_decides_its_path(sysfs, slot, node, expected):
    sysfs.nic("mlx5_0", slot, node)
    assert path(GPU, "mlx5_0") is expected


def test_nearer_paths_sort_first_and_only_crossing_sockets_is_slow():
    assert Path.SWITCH < Path.SWITCHES < Path.HOST_BRIDGE < Path.SOCKET < Path.CROSS_SOCKET < Path.UNKNOWN
    assert [one.words for one in Path if one.slow] == ["across sockets"]


@pytest.mark.parametrize(("package", "expected"), [(0, Path.SOCKET), (1, Path.CROSS_SOCKET)])
def test_two_nodes_may_be_one_socket(sysfs, package, expected):
    sysfs.pci(GPU_SLOT, 0, local_cpulist="0-15,64-79")
    sysfs.nic("mlx5_0", OTHER_HOST_BRIDGE, 1, local_cpulist="16-31,80-95")
    sysfs.write("devices/system/cpu/cpu0/topology/physical_package_id", 0)
    sysfs.write("devices/system/cpu/cpu16/topology/physical_package_id", package)
    assert path(GPU, "mlx5_0") is expected


def test_a_machine_with_one_node_need_not_number_it(sysfs):
    sysfs.nic("mlx5_0", OTHER_HOST_BRIDGE, -1)
    sysfs.write("devices/system/node/node0/cpulist", "0-7")
    assert path(GPU, "mlx5_0") is Path.SOCKET


def test_a_sub_function_is_where_its_parent_is(sysfs):
    sysfs.pci(FAR_HOST_BRIDGE, 1)
    sysfs.write(f"devices/{FAR_HOST_BRIDGE}/mlx5_core.sf.2/sfnum", 88)
    sysfs.link("class/infiniband/mlx5_2/device", f"devices/{FAR_HOST_BRIDGE}/mlx5_core.sf.2")
    assert path(GPU, "mlx5_2") is Path.CROSS_SOCKET


@pytest.mark.parametrize("spelling", ["0000:3B:00.0", "00000000:3B:00.0"], ids=["CUDA", "nvidia-smi"])
def test_nvidias_spellings_of_an_address_are_understood(sysfs, spelling):
    sysfs.pci(OTHER_HOST_BRIDGE)
    sysfs.nic("mlx5_0", BESIDE_THE_GPU)
    assert path(spelling, "mlx5_0") is Path.SOCKET


@pytest.mark.parametrize("gpu", [None, "", "0000:99:00.0", "../.."])
def test_no_such_gpu_has_no_path(sysfs, gpu):
    sysfs.nic("mlx5_0", BESIDE_THE_GPU)
    assert path(gpu, "mlx5_0") is Path.UNKNOWN


@pytest.mark.parametrize("nic", ["absent", "rxe0", "platform", "dangling", "loop", "garbled"])
def test_an_odd_tree_has_no_path(sysfs, nic):
    sysfs.write("class/infiniband/rxe0/parent", "eth0")
    sysfs.write("devices/platform/soc/modalias")
    sysfs.link("class/infiniband/platform/device", "devices/platform/soc")
    sysfs.link("class/infiniband/dangling/device", f"devices/{BESIDE_THE_GPU}")
    sysfs.link("class/infiniband/loop/device", "class/infiniband/loop/device")
    sysfs.nic("garbled", FAR_HOST_BRIDGE, b"\xff\xfe")
    assert path(GPU, nic) is Path.UNKNOWN

"""The double, judged by NVIDIA's unmodified GPUNetIO. None of the product runs here."""

import json

import pytest

from .double import Double, Port, missing, nvidia, roce

pytestmark = pytest.mark.thorough  # the wheel takes 570 MB


@pytest.fixture
def start(tmp_path, start_process, missing_tool):
    if remedy := missing() or nvidia.missing():
        missing_tool(remedy)

    def start_on(link):
        double = Double(tmp_path / link, {"mlx5_0": [roce(nvidia.ADDRESS) if link == "roce" else Port()]})
        return double, start_process(environment=double.env | {"DOCA_GPUNETIO_DISABLE_GDRCOPY": "1"})

    return start_on


def assert_all_went_well(double, route):
    assert not double.log("stray_doorbell", "queue_error", "dropped")
    assert not [line for line in double.log() if line.get("errno")]
    assert not double.leaks()
    umems = {line["umem"]: (line["gpu"], line["dmabuf"]) for line in double.log("reg_umem")}
    assert [umems[line["umem"]] for line in double.log("create_qp", "create_cq")] == 4 * [(True, route == "dma-buf")]


@pytest.mark.parametrize("link", ["infiniband", "roce"])
@pytest.mark.parametrize("route", nvidia.ROUTES)
def test_its_host_code_connects_two_qps_and_rings(start, link, route):
    double, process = start(link)
    assert process.call(nvidia.connect, link, route)
    assert_all_went_well(double, route)


def test_the_record_of_its_commands_is_true(start):
    sent = {}
    for link in ("infiniband", "roce"):
        double, process = start(link)
        assert process.call(nvidia.connect, link)
        sent[link] = nvidia.last_commands(double.log())
    if not nvidia.RECORDED.exists():
        nvidia.RECORDED.write_text(json.dumps(sent, indent=1) + "\n")
        pytest.fail(f"{nvidia.RECORDED} was missing, and has been written.")
    assert sent == json.loads(nvidia.RECORDED.read_text())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("link", "handler", "route", "collapsed"),
    [
        ("infiniband", "gpu", "dma-buf", False),
        ("roce", "gpu", "peer", True),
        ("roce", "cpu", "dma-buf", False),
    ],
)
def test_its_device_code_moves_data(start, missing_tool, link, handler, route, collapsed):
    double, process = start(link)
    if not nvidia.kernel():
        missing_tool("needs nvcc to compile NVIDIA's device code")
    assert process.call(nvidia.move_data, link, handler, route, collapsed) == (True, True, 256)
    assert_all_went_well(double, route)

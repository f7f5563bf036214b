"""When a NIC's writes need a flush, which memory has relaxed ordering, and CUDA's synchronous copies."""

import contextlib
import functools
from unittest import mock

import numpy
import pytest

import gpunetio
from gpunetio._runtime import arrays, choice

from .cards import StandInGpu
from .ends import OK, End, connect
from .machines import BESIDE_THE_GPU, OTHER_ROOT_PORT

DRIVERS = pytest.mark.parametrize("driver", ["mlx5", "proxy"])
WRITE, READ = 0x08, 0x10


def platform(**facts):
    executor = StandInGpu()
    vars(executor).update(facts)
    return mock.patch.object(choice, "cpu_executor", return_value=executor)


@DRIVERS
@pytest.mark.parametrize(
    ("facts", "slot", "flush"),
    [
        ({}, BESIDE_THE_GPU, "no"),
        ({"architecture": 80}, BESIDE_THE_GPU, "no"),
        ({"orders_nic_writes": False}, OTHER_ROOT_PORT, "yes"),
        ({"has_c2c": True}, BESIDE_THE_GPU, "yes"),
        ({"has_c2c": True}, None, "yes"),
        ({"has_c2c": True}, OTHER_ROOT_PORT, "no"),
    ],
)
def test_the_platform_decides_on_the_flush(lab, driver, facts, slot, flush):
    lab.machine(having=[functools.partial(platform, **facts)], slots=slot and {"mlx5_0": (slot, 0)})
    opened = lab.open(driver=driver)
    assert (opened.details["flush"], "gpu_memory" in opened.capabilities) == (flush, True)


def get_then_wait_for_a_signal(config):
    with contextlib.ExitStack() as opened:
        near, far = connect(*(opened.enter_context(contextlib.closing(End(config=config))) for _ in range(2)))
        assert near.run("get", 4096, 1) == [OK]
        assert near.read() == far.read()
        assert near.run("signal", 0, 1) == [OK]
        far.run("watch", 8, 1)


@pytest.mark.parametrize(("flush", "count"), [("auto", 0), ("always", 1)])
def test_the_proxy_has_its_nic_read_gpu_memory_after_a_get_and_a_signal(lab, flush, count):
    lab.machine(having=[platform], trace=True)
    lab.call(get_then_wait_for_a_signal, {"driver": "proxy", "flush": flush})
    transfers = [
        (line["opcode"], line["length"]) for line in lab.double.log("entry") if line["opcode"] in (WRITE, READ)
    ]
    assert transfers == [(READ, 4096), *[(WRITE, 8)] * 2 * count]


def test_a_config_that_always_flushes_opens_with_no_nic_too(lab):
    lab.machine({})
    assert lab.open(flush="always").driver == "soft"


def one_of_each(dev):
    return len([dev.alloc(1001), dev.register(numpy.zeros(1002, "uint8")), dev.signals(126), dev.queue(16)])


@DRIVERS
@pytest.mark.parametrize(("ordering", "relaxed"), [("auto", [1001, 1002]), ("strict", [])])
def test_only_data_has_relaxed_ordering(lab, driver, ordering, relaxed):
    lab.machine(having=[platform])
    lab.open(one_of_each, driver=driver, pcie_ordering=ordering)
    lines = lab.double.log("reg_mr", "reg_dmabuf_mr")
    assert {1001, 1002, 1008} <= {line["length"] for line in lines}
    assert [line["length"] for line in lines if line["relaxed_ordering"]] == relaxed


def shared_with_the_nic():
    executor = StandInGpu()
    with (
        mock.patch.object(choice, "cpu_executor", return_value=executor),
        mock.patch.object(executor, "share_with_nic") as share,
        gpunetio.open("rdma", executor="cpu") as dev,
    ):
        one_of_each(dev)
        return {call.args[0].nbytes for call in share.call_args_list}


def test_the_executor_hears_of_memory_that_a_nic_gets(lab):
    assert lab.call(shared_with_the_nic) >= {1001, 1008}


@pytest.mark.parametrize(
    ("flags", "is_vmm", "pointers", "flags_after"), [(4, False, 1, 4), (4, True, 1, 4 | 128), (128, True, 0, 128)]
)
def test_sync_memops_goes_on_the_context_only_where_the_pointer_refuses_it(
    missing_tool, flags, is_vmm, pointers, flags_after
):
    try:
        from gpunetio._runtime.cuda import gpudirect
    except ImportError:
        missing_tool("cuda-bindings is missing: pip install --group nvrtc")
    statuses, state = gpudirect.driver.CUresult, [flags]
    on_pointer = mock.Mock(return_value=(statuses.CUDA_ERROR_NOT_SUPPORTED if is_vmm else statuses.CUDA_SUCCESS,))
    with mock.patch.multiple(
        gpudirect.driver,
        cuCtxGetFlags=lambda: (statuses.CUDA_SUCCESS, state[-1]),
        cuCtxSetFlags=lambda new: (state.append(new), (statuses.CUDA_SUCCESS,))[1],
        cuPointerSetAttribute=on_pointer,
    ):
        gpudirect.sync_memops(mock.MagicMock(), 4096)
    assert (on_pointer.call_count, state[-1]) == (pointers, flags_after)


def sync_memops_on_a_gpu():
    from cuda.bindings import driver

    from gpunetio._runtime.cuda.context import call

    executor = choice.cuda_executor(None)
    array = executor.xp.zeros(1 << 20)
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
    with executor.current():
        for memory in (executor.adopt(arrays.inspect(array, executor.stream_of)), executor.allocate(8, "gpu")):
            executor.share_with_nic(memory)
            on_context = call(driver.cuCtxGetFlags) & int(driver.CUctx_flags.CU_CTX_SYNC_MEMOPS)
            assert on_context or call(driver.cuPointerGetAttribute, attribute, memory.address)


@pytest.mark.gpu
def test_a_gpu_takes_sync_memops_for_an_array_and_for_our_own_memory(start_process):
    start_process().call(sync_memops_on_a_gpu)  # elsewhere, since the context keeps its flag

"""What a second backend costs a kernel in stack and code. NVRTC says, without a GPU."""

import pytest

import gpunetio
from gpunetio_doca_sdk import DocaSdk
from gpunetio_verbs_open import VerbsOpen

from . import stack

pytestmark = pytest.mark.slow

BOTH = [DocaSdk, VerbsOpen]
NEEDS_A_STACK = """
extern "C" __global__ void indexed(int* data) {
    volatile int own[100];
    for (int i = 0; i < 100; ++i) own[i] = data[i];
    data[0] = own[data[1]];
}
extern "C" __global__ void plain(int* data) { data[0] = 1; }
"""


@pytest.fixture
def usage(missing_tool):
    def measured(*arguments):
        try:
            return stack.usage(*arguments)
        except gpunetio.Unavailable:
            missing_tool("NVRTC is missing: pip install --group nvrtc")

    return measured


def test_the_count_sees_a_stack(usage):
    found = usage(NEEDS_A_STACK, [VerbsOpen])
    assert (found["indexed"].stack, found["plain"].stack) == (400, 0)
    assert 0 < found["plain"].registers < found["indexed"].registers


def test_with_registers_to_spare_both_backends_need_no_stack(usage):
    found = usage(stack.SOURCE, BOTH, stack.LIMITS["no limit"])
    assert {kernel: used.stack for kernel, used in found.items()} == {"put_and_wait": 0, "many_calls": 0}


def test_under_the_default_limit_a_second_backend_adds_no_copy_of_the_code_and_next_to_no_stack(usage):
    """Its tag and its doorbell may change which few registers a capped kernel spills."""
    both, one = usage(stack.SOURCE, BOTH), usage(stack.SOURCE, [VerbsOpen])
    assert [kernel for kernel in one if both[kernel].stack > one[kernel].stack + 16] == []
    assert [kernel for kernel in one if both[kernel].code > 1.2 * one[kernel].code] == []

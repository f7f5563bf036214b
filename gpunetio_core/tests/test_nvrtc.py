"""Every kernel of the project builds for a GPU. This needs no GPU, so CI sees a break in device code."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import gpunetio
from gpunetio._core.kernels import deferred
from gpunetio._core.kernels.compile import make_program
from gpunetio._runtime.program import read_notes, read_signatures
from gpunetio.eth import _assembler, placements
from gpunetio.link import _hub
from gpunetio.moe import _arena

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FOLDERS = [ROOT / name for name in ("gpunetio_core/src", "backends", "conformance/src")]
FILES = sorted(path for folder in FOLDERS for path in folder.rglob("*.cu") if "src" in path.relative_to(ROOT).parts)
EXAMPLES = sorted(path for path in (ROOT / "docs/examples").glob("*.py") if "__global__" in path.read_text())
EXAMPLES += [ROOT / "README.md", ROOT / "docs/tutorial.md"]

EVERY_CALL = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

extern "C" __global__ void every_call(Span<rdma::Queue> queues, rdma::Remote far, Buffer near,
                                      rdma::RemoteSignal out, Signal in, size_t* result) {
    rdma::Queue q = queues[threadIdx.x];
    q.put(far, near, 8, Post::defer);
    q.put_signal(far, near, 8, out[1]);
    q.signal(out);
    q.put_value(far, 1.5f);
    q.get(near, far, 8);
    q.fetch_add(near, far, 1);
    q.compare_swap(near, far, 1, 2);
    for (int scope = 0; scope < 3; ++scope) {
        q.put(Scope(scope), far, near, *result);
        q.put_signal(Scope(scope), far, near, *result, out, 2, Post::defer);
        q.get(Scope(scope), near, far, *result);
    }
    q.ring();
    *result = q.test(q.send(near, 4)) + q.wait(q.recv(near, 4)).bytes + q.read_signal(in);
    if (q.flush() == q.status()) q.wait_signal(in, 1, Timeout::ms(3));
}
"""

EVERY_DMA_CALL = r"""
#include <gpunetio/dma.cuh>
using namespace gpunetio;

extern "C" __global__ void every_dma_call(Span<dma::Queue> queues, Buffer dst, Buffer src, dma::File file, Scope scope,
                                          size_t* result) {
    dma::Queue q = queues[threadIdx.x];
    q.copy(dst, src, *result, Post::defer);
    q.ring();
    q.wait(q.copy(scope, dst, src + 1, *result), Timeout::ms(3));
    if (q && file) *result = q.test(q.read(dst, file, 1, file.size() - 1));
    if (q.flush() == q.status()) q.write(file, 0, src, 8, Post::defer);
}
"""

EVERY_ETH_CALL = r"""
#include <gpunetio/eth.cuh>
using namespace gpunetio;

extern "C" __global__ void every_eth_call(eth::Receiver rx, Span<eth::Sender> senders, Buffer room, eth::Flow flow,
                                          Scope scope, size_t* result) {
    eth::Sender tx = senders[threadIdx.x];
    auto packets = rx.each(scope, Timeout::ms(3));
    for (eth::Packet p : packets) {
        *result += p.time() + p.wire_size() + p.layers().vlan + p.udp_header().be<uint16_t>(2) + eth::checksum(p.ip());
        if (eth::turn_around(p.frame())) tx.in_turn(p.index()).send(p);
        else tx.in_turn(p.index()).skip();
    }
    eth::HeldPacket held = rx.receive();
    eth::Draft draft = eth::write_udp(eth::Bytes(room), flow, eth::copy(eth::Bytes(room + 64), held.udp_payload()));
    held.release();
    if (!eth::set_checksums(draft.frame)) draft = eth::write_ethernet(eth::Bytes(room), flow, 0xaefe, 46);
    draft.payload.slice(1).set_be(0, 1.5f);
    Ticket ticket = tx.send(draft.frame, Post::defer);
    tx.ring();
    tx.sleep_until(tx.now() + 1000);
    if (tx.test(ticket)) tx.wait(tx.send_at(*result, room, 60));
    *result = tx.flush() == tx.status() && rx.status() == packets.status();
}
"""


def quickly(program):
    """Leaves out the optimiser, and a kernel's form for blocks of 1,024 threads. They take nearly all of the time."""
    if os.environ.get("WHOLE_SUITE") == "1" or program.is_built_in:
        return program
    return replace(program, options=(*program.options, "-maxrregcount=255", "-Ofc=max"))


@pytest.fixture
def build(missing_tool):
    def kernels(source, architecture="sm_90", defines=(), *, whole=False, names=()):
        try:
            from gpunetio._runtime.cuda.nvrtc import Nvrtc

            compiler = Nvrtc(architecture)
        except (ImportError, gpunetio.Unavailable):
            missing_tool("NVRTC is missing: pip install --group nvrtc")
        program = make_program(source, tuple(map(Path, gpunetio.include_dirs())), dict(defines), (), names)
        binary = compiler.build(program if whole else quickly(program))
        assert read_notes(binary).warnings == []
        return set(read_signatures(binary))

    return kernels


def declared(text):
    return set(re.findall(r'extern "C" __global__ void (?:__launch_bounds__\(.*?\)\s+)?(\w+)\(', text))


@pytest.mark.parametrize(
    ("architecture", "defines"),
    [
        ("sm_75", {}),  # with every backend, and no instruction for fp8
        ("sm_90", {"RANKS": 8, "LOCAL_EXPERTS": 32, "HIDDEN": 7168, "TOP_K": 8, "IS_FLOAT16": 0, "MAY_MASK": 1}),
    ],
    ids=["any_sizes", "known_sizes"],
)
def test_the_kernels_of_experts_build(build, architecture, defines):
    macros = {f"GPUNETIO_MOE_{name}": value for name, value in defines.items()} | {"GPUNETIO_TEAM_NETWORK": not defines}
    assert len(build(_arena.SOURCE, architecture, macros, names=_arena.KERNELS)) == len(_arena.KERNELS)


@pytest.mark.parametrize("path", [path for path in FILES if path != _arena.SOURCE], ids=lambda path: path.name)
def test_a_kernel_file_builds(build, path):
    variants = {deferred.SOURCE: [deferred.defines_for("rdma")], _hub.KERNELS: [{"KERNELS_COPY": n} for n in (0, 1)]}
    for defines in variants.get(path, [{}]):
        kernels = build(path, defines=defines)
        assert kernels
        assert kernels >= declared(path.read_text())


@pytest.mark.parametrize("place", [placements.spead(8192), placements.vita49(), placements.rtp()], ids=range(3))
def test_an_assemblers_kernels_build(build, place):
    defines = {"PACKETS": 1000, "PAYLOAD_BYTES": 8192, "WINDOW": 2}
    assert "gpunetio_assemble" in build(_assembler.PRELUDE + place + _assembler.EPILOGUE, defines=defines, whole=True)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_examples_kernels_build(build, path):
    (source,) = re.findall(r'r"""(.*?)"""', path.read_text(), re.DOTALL)
    assert build(source, whole=path.suffix == ".md") == declared(source)


@pytest.mark.parametrize(
    "architecture",
    ["sm_75", "sm_90", *(pytest.param(one, marks=pytest.mark.thorough) for one in ("sm_80", "sm_100", "sm_121"))],
)
def test_every_call_builds_for_each_generation(build, architecture):
    kernels = build(EVERY_CALL + EVERY_ETH_CALL + EVERY_DMA_CALL, architecture)
    assert kernels == {"every_call", "every_eth_call", "every_dma_call"}


def test_every_rdma_call_builds_as_it_does_for_a_user(build):
    assert build(EVERY_CALL, whole=True) == {"every_call"}


@pytest.mark.parametrize("architecture", ["sm_90", pytest.param("sm_80", marks=pytest.mark.thorough)])
def test_an_owner_s_posts_build_with_blueflame(build, architecture):
    body = "q.exclusively([&](auto& own) { own.wait(own.put(far, near, 8)); });"
    kernel = f'extern "C" __global__ void post(rdma::Queue q, rdma::Remote far, Buffer near) {{ {body} }}'
    source = f"#include <gpunetio/rdma.cuh>\nusing namespace gpunetio;\n{kernel}"
    assert build(source, architecture, {"GPUNETIO_MLX5_BLUEFLAME": 1}) == {"post"}


@pytest.mark.thorough
def test_our_headers_sit_beside_cudas_own(build):
    includes = "#include <cuda/std/cstdint>\n#include <cuda_fp16.h>\n#include <stdint.h>\n"
    assert build(includes + EVERY_CALL + includes) == {"every_call"}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@pytest.mark.thorough
def test_nvcc_builds_every_call_with_no_stack(tmp_path):
    (tmp_path / "kernel.cu").write_text(EVERY_CALL)
    includes = [f"-I{folder}" for folder in gpunetio.include_dirs()]
    command = ["nvcc", "-std=c++17", "-arch=sm_90", "-c", "-Xptxas", "-v", *includes, "kernel.cu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert set(re.findall(r"(\d+) bytes stack frame", result.stderr)) == {"0"}

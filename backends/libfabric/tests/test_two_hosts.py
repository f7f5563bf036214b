"""The conformance suite and a team over tcp, between two network namespaces. WHOLE_SUITE=1 runs all of the suite."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from conformance.tests.two_hosts import CROSSING, TEAM_CHOICE, agreed_report, covered, run_both
from gpunetio_core.tests.link.kv_service import model, survive_kills  # noqa: F401

# Each guarantee and verb.
SUBSET = """
    make_different_calls overtake_a_long_put held_back_is_not post_to_a_closed_peer add_in_64_bits read_only_buffer
    close_aborts_a_waiting call_works_if_claimed both_ends_put get_returns_what fetch_add_gives receives_match
"""
CHOSEN = [] if os.environ.get("WHOLE_SUITE") == "1" else ["-k", " or ".join(SUBSET.split())]
OVER_THE_CABLE = {"GPUNETIO_BACKENDS__LIBFABRIC__DRIVER": "tcp", "GPUNETIO_BACKENDS__LIBFABRIC__INTERFACE": "wire"}
# p2p joins processes that can see each other, so each host gets process ids of its own.
APART = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
HOLD = ["sh", "-c", "echo made; exec cat"]  # keeps a namespace until its input ends


def inside(holder):
    return ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]


@pytest.fixture
def hosts(missing_tool):
    """Two processes, each in a namespace whose only way out is a cable to the other's."""
    if not all(map(shutil.which, ["ip", "nsenter", "unshare"])):
        missing_tool("apt install iproute2 util-linux")
    with contextlib.ExitStack() as stack:

        def hold(*command):
            holder = subprocess.Popen([*command, *HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            if not stack.enter_context(holder).stdout.readline():
                missing_tool("This user may not make namespaces: sysctl kernel.unprivileged_userns_clone=1")
            return holder

        first = hold("unshare", "--map-root-user", "--net")
        second = hold(*inside(first), "unshare", "--net")
        cable = f"link add wire type veth peer name wire netns {second.pid}\n"
        for number, holder in enumerate((first, second), 1):
            setup = cable if holder is first else ""
            setup += f"address add 192.0.2.{number}/24 dev wire\nlink set wire up\nlink set lo up\n"
            subprocess.run([*inside(holder), "ip", "-batch", "-"], input=setup, text=True, check=True)
        yield first, second


def bytes_received(holder):
    lines = Path(f"/proc/{holder.pid}/net/dev").read_text().splitlines()
    return {name.strip(): int(counts.split()[0]) for name, _, counts in (line.partition(":") for line in lines[2:])}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_suite_passes_between_two_namespaces(libfabric_python, hosts, tmp_path):
    command = [libfabric_python, "-m", "gpunetio", "conformance", "--backend", "libfabric"]
    listener, connector = ([*inside(holder), *command] for holder in hosts)
    ends = run_both(
        listener,
        [*connector, "-m", "not large", *CHOSEN],
        tmp_path,
        host="192.0.2.1",
        variables=OVER_THE_CABLE,
        seconds=1700,
    )
    report = agreed_report(*ends)
    assert [(end["driver"], end["nic"], end["tier"]) for end in report["ends"].values()] == [
        ("tcp", "wire", "proxy")
    ] * 2
    for direction in CROSSING:
        assert covered(report, direction) >= {*range(1, 9), "get", "atomics", "send"}
    for holder in hosts:  # two long puts of 8 MiB, which a pair of queues on one host would send by lo
        received = bytes_received(holder)
        assert received["wire"] > 16 << 20
        assert CHOSEN == [] or received["lo"] < 16 << 20


@pytest.mark.thorough
@pytest.mark.timeout(1800)
def test_the_team_suite_passes_between_two_namespaces(libfabric_python, hosts, tmp_path):
    command = [libfabric_python, "-m", "gpunetio", "conformance", "--backend", "libfabric", "--family", "team"]
    listener, connector = ([*inside(holder), *command] for holder in hosts)
    ends = run_both(
        listener, [*connector, *TEAM_CHOICE], tmp_path, host="192.0.2.1", variables=OVER_THE_CABLE, seconds=1700
    )
    report = agreed_report(*ends)
    assert [(end["driver"], end["nic"]) for end in report["ends"].values()] == [("tcp", "wire")] * 2
    for direction in CROSSING:
        assert covered(report, direction) >= {*range(1, 9)}


@pytest.mark.slow
def test_a_team_takes_p2p_within_each_namespace_and_libfabric_between(libfabric_python, hosts, tmp_path, missing_tool):
    if not importlib.util.find_spec("torch"):
        missing_tool("pip install torch")
    program = Path(__file__).parents[3] / "gpunetio_core/tests/team/launched.py"
    variables = os.environ | OVER_THE_CABLE | {"GPUNETIO_RDMA__BACKEND": "libfabric"}
    warm = [libfabric_python, "-c", "import gpunetio; gpunetio.Team.local(1, executor='cpu')"]
    subprocess.run([*inside(hosts[0]), *warm], env=variables, check=True)  # compiles once for all
    both = ["sh", "-c", '"$0" "$1" "$2" "$3" 4 & "$0" "$1" "$2" "$4" 4 && wait $!', libfabric_python, program]
    with contextlib.ExitStack() as stack:
        runs = []
        for holder, ranks in zip(hosts, ("01", "23"), strict=True):
            command = [*inside(holder), *APART, *both, tmp_path / "store", *ranks]
            runs.append(
                stack.enter_context(subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True))
            )
            stack.callback(runs[-1].kill)
        outputs = [run.communicate(timeout=250)[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    assert outputs[0].count("through dma,dma,libfabric,libfabric") == 4
    assert outputs[1].count("through libfabric,libfabric,dma,dma") == 4
    assert all(bytes_received(holder)["wire"] > 1 << 20 for holder in hosts)


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_ddp_and_fsdp2_give_gloo_s_losses_between_two_namespaces(libfabric_python, hosts, tmp_path, missing_tool):
    if not importlib.util.find_spec("transformers"):
        missing_tool("pip install torch transformers")
    program = Path(__file__).parents[3] / "gpunetio_core/tests/torch_backend/against_gloo.py"
    variables = os.environ | OVER_THE_CABLE | {"GPUNETIO_RDMA__BACKEND": "libfabric", "GLOO_SOCKET_IFNAME": "wire"}
    torchrun = [libfabric_python, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    with contextlib.ExitStack() as stack:
        runs = []
        for node, holder in enumerate(hosts):
            place = f"--node-rank={node}", "--master-addr=192.0.2.1", f"--local-addr=192.0.2.{node + 1}"
            command = [*inside(holder), *APART, *torchrun, *place, program, tmp_path]
            runs.append(
                stack.enter_context(subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True))
            )
            stack.callback(runs[-1].kill)
        outputs = [run.communicate(timeout=500)[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    assert "DDP and FSDP2 gave gloo's losses for 20 steps, through dma,dma,libfabric,libfabric" in outputs[0]


@pytest.mark.thorough
def test_the_kv_service_survives_kills_between_two_namespaces(libfabric_python, hosts, model):  # noqa: F811
    settings = [f"{name}={value}" for name, value in (OVER_THE_CABLE | {"GPUNETIO_RDMA__BACKEND": "libfabric"}).items()]
    pythons = ([*inside(holder), *APART, "env", *settings, libfabric_python] for holder in hosts)
    survive_kills(model, *pythons, "192.0.2.1", 7700, "libfabric")
    assert bytes_received(hosts[1])["wire"] > 256 << 10

"""`gpunetio bench` on the ConnectX double: with stock ib_write_bw in either role, and from one driver to the other."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from .double import Double, Port, missing, roce

BENCH = f"{shlex.quote(sys.executable)} -m gpunetio bench"
ADDRESS = "127.0.0.1:18515"
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child"]  # perftest listens on every address
INFINIBAND, ETHERNET = Port(), roce("10.0.0.1")
slow = pytest.mark.thorough


@pytest.fixture
def run_pair(missing_tool, tmp_path):
    """Runs a server and then a client in a network of their own. Gives each one's status, output and errors."""
    if remedy := missing():
        missing_tool(remedy)
    if not all(map(shutil.which, ["ib_write_bw", "ip", "ss", "unshare"])):
        missing_tool("needs the stock tools: apt install perftest iproute2 util-linux")
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        missing_tool("needs to make a network namespace: allow unprivileged user namespaces")

    def run(server, client, port=INFINIBAND):
        script = f"""
            ip link set lo up
            ({server} >server.out 2>server.err; echo $? >server.status) &
            until ss -Hlt | grep -q . || test -e server.status; do sleep 0.05; done
            {client} >client.out 2>client.err; echo $? >client.status
            wait
        """
        double = Double(tmp_path, {"mlx5_0": [port]})
        settings = {"GPUNETIO_EXECUTOR": "cpu", "GPUNETIO_BACKENDS__VERBS_OPEN__DRIVER": "mlx5"}
        double.run([*ISOLATED, "sh", "-c", script], env=settings, cwd=tmp_path, check=True)
        return double, *(result_of(tmp_path, role) for role in ("server", "client"))

    return run


def result_of(folder, role):
    status, out, err = ((folder / f"{role}.{part}").read_text() for part in ("status", "out", "err"))
    return subprocess.CompletedProcess(role, int(status), out, err)


def with_perftest(run_pair, role, ours, theirs, port=INFINIBAND, program="ib_write_bw"):
    ours, theirs = f"{BENCH} write --perftest {role} {ADDRESS} {ours}", f"{program} -F {theirs}"
    if role == "--listen":
        return run_pair(ours, f"{theirs} 127.0.0.1", port)
    double, stock, bench = run_pair(theirs, ours, port)
    return double, bench, stock


@pytest.mark.parametrize("role", ["--connect", "--listen"])
@pytest.mark.parametrize(
    ("flags", "port", "size", "queues"),
    [
        pytest.param("-q 3 -s 100 -x 3 -d mlx5_0", ETHERNET, 100, 3, id="roce, queues"),
        pytest.param("", INFINIBAND, 65536, 1, id="infiniband", marks=slow),
        pytest.param("-a -x 0", INFINIBAND, 2**23, 1, id="infiniband with a GID, all sizes", marks=slow),
    ],
)
def test_both_programs_report_one_run(run_pair, role, flags, port, size, queues):
    iterations = 5 if "-a" in flags else 200
    flags = f"{flags} -n {iterations}"
    double, bench, stock = with_perftest(run_pair, role, f"{flags} --json", flags, port)
    assert (bench.returncode, stock.returncode) == (0, 0), bench.stderr + stock.stderr

    (entry,) = json.loads(bench.stdout)["benchmarks"]
    own, other = ("target", "requester") if role == "--listen" else ("requester", "target")
    assert (entry["role"], entry[own]["driver"], entry["verified"]) == (own, "mlx5", False)
    assert entry[other]["program"].startswith("perftest ")
    assert (entry["iterations"], entry["queues"]) == (iterations, queues)
    (ours,) = (row["value"] for row in entry["rows"] if (row["case"], row["unit"]) == (f"{size} B", "GB/s"))
    (theirs,) = re.findall(rf"^ {size} +{iterations * queues} +\S+ +(\S+)", stock.stdout, re.MULTILINE)
    assert ours * 1e9 / 2**20 == pytest.approx(float(theirs), rel=0.001, abs=0.01)
    assert not double.log("dropped", "queue_error")
    assert not double.leaks()


@slow
def test_the_smaller_mtu_and_the_named_gid_are_used(run_pair):
    double, bench, _ = with_perftest(run_pair, "--connect", "-n 5 -x 2", "-m 512 -x 2", ETHERNET)
    assert "Contents   not verified: perftest" in bench.stdout, bench.stderr
    ready = [line for line in double.log("modify_qp") if line.get("path_mtu")]
    assert [(line["path_mtu"], line["gid_index"]) for line in ready] == [(2, 2)] * 2


@slow
@pytest.mark.parametrize(
    ("role", "ours", "theirs", "words"),
    [
        ("--connect", "-q 2", "", "fewer queues than this end"),
        ("--listen", "", "-q 2", "more queues than this end"),
        ("--connect", "-s 1000000", "", "the same -s or -a"),
    ],
)
def test_other_flags_at_perftests_end_get_a_sentence(run_pair, role, ours, theirs, words):
    _, bench, _ = with_perftest(run_pair, role, f"{ours} -n 5", f"{theirs} -n 5")
    assert words in bench.stderr
    assert bench.returncode == 1


@slow
def test_reads_are_not_reported_as_writes(run_pair):
    _, bench, _ = with_perftest(run_pair, "--listen", "", "-n 5", program="ib_read_bw")
    assert "wrote nothing here" in bench.stderr
    assert bench.returncode == 1


@slow
@pytest.mark.parametrize("name", ["read", "send", "write-latency"])
def test_a_proxy_end_and_a_direct_end_run_together(run_pair, name):
    proxy, direct = f"GPUNETIO_BACKENDS__VERBS_OPEN__DRIVER=proxy {BENCH}", BENCH
    server, client = (proxy, direct) if name == "send" else (direct, proxy)
    flags = "-n 20" if "latency" in name else "-n 300 -q 2"
    double, *ends = run_pair(f"{server} {name} --listen {ADDRESS}", f"{client} {name} {flags} --connect {ADDRESS}")
    for end in ends:
        assert "Contents   verified" in end.stdout, end.stderr
        assert "verbs_open/proxy on mlx5_0" in end.stdout
        assert "verbs_open/mlx5 on mlx5_0" in end.stdout
    assert not double.leaks()

"""Each Python name, command and option that the manual of release 0.1.0 shows is still there, where it shows it.

A table lists names and signatures, separated by semicolons. A signature may gain parameters that have defaults.
`name=...` pins that there is a default, where the manual does not say which. A name that CHANGELOG.md replaces is
pinned in its new form."""

import contextlib
import importlib
import inspect
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy
import pytest

import gpunetio
from gpunetio import backend, hooks

QUEUE = "depth; error; closed; reset(); close()"
BUFFER = "array; read(); write(values); shape; dtype; nbytes; memory; closed; __dlpack__; close(); handle"
SIGNALS = "descriptor; read(); close(); wait(index, at_least=None, *, timeout=None, stream=...); handle"
DEVICE = """alloc(shape, dtype="uint8", *, memory="auto", access="write"); register(array, *, access=None);
    table(handles); stream(); check(); abort(); close(); info; xp; __enter__; __exit__"""
OFFSETS = "dst_offset=0, src_offset=0, stream=None"

MODULES = {
    "gpunetio": """open(family, *, backend=..., require=..., timeout=..., executor=..., gpu=..., backends=..., seed=...,
        nic=..., also=..., source=..., sink=...); compile(source, *devices, defines=None, options=());
        include_dirs(); get_include(); Channel(dev, *, max_message=65536, depth=16, backend=None);
        Team(dev, peers, *, rank=..., size=..., timeout=..., queues=1, depth=..., p2p=True);
        Team.local(n, *, queues=..., depth=..., p2p=..., **open_keywords); Shared; SharedSignals;
        eth.Flow(source=..., destination=..., *, source_mac=..., destination_mac=..., vlan=..., priority=0,
        traffic_class=0, ttl=64)""",
    "gpunetio.eth": "Flow",
    "gpunetio.hooks": "hookimpl",
    "gpunetio.cli.output": "print_json(document); print_table; progress()",
    "gpunetio_conformance.plugin": "pytest_addoption",
    "gpunetio.backend": """Backend.priority; Backend.config_model; Backend.own_capabilities;
        Backend.probe(self, request); Backend.open(self, candidate, request); Backend.diagnose(self, request);
        Section; Wire; DeviceCode(header, type, include_dirs); Finding(check, level, detail, remedy=...);
        Tier.DIRECT; Tier.PROXY; Tier.HOST_ONLY;
        Candidate(driver, tier, *, capabilities=..., nic=..., distance=..., data=..., reason=..., remedy=...,
        hardware_present=..., software=...); Candidate.available; Candidate.unavailable(self, reason, remedy=...);
        Request(*, family, executor, config, configs=..., nic, source=..., sink=...);
        Device.register(self, memory, access); Device.close(self); Device.details; Device.known_failures;
        Device.allocate; Device.adopt; Device.queue(self, request); Device.attach(self, descriptor, nbytes);
        Device.has_put_value; Queue.state(self); Queue.close(self); Queue.describe(self, code); Queue.check(self);
        Queue.inject(self, fault); Queue.kernels_copy; Queue.address(self); Queue.connect(self, peer);
        Queue.reset(self); Buffer.descriptor(self); BaseBuffer.close(self); Route(base, key, mapped=..., close=...);
        QueueRequest.allocate(self, nbytes, kind=...); QueueRequest.fail(self, code);
        Permit(executor, memory=..., access=...); Permit.find(executor, name); Permit.memory(self, nbytes);
        Permit.close(self); Ring(request); Ring.state(self); Ring.reset(self); Doorbell; HostDoorbell(request);
        HostThread(); HostThread.paused(self); Poller; Drain(thread, request, doorbell, *, context, post, poll=...)""",
    "gpunetio.backend.eth": """Device.receiver; Device.sender; Device.now; Device.complete; Filter; Receiver.counts;
        Sender.counts""",
    "gpunetio.backend.dma": "Device.queue; Device.file; Queue.reset; File.reason; File.close",
}

OBJECTS = {
    "rdma": f"""{DEVICE}; signals(n, *, memory="auto"); queue(depth=..., *, backend=None, first_index=0);
        attach(descriptor); add_backend(name); preload()""",
    "info": """family; backend; driver; tier; nic; protocol; capabilities; limits; details; known_failures; executor;
        hardware; gpu; candidates; also; software""",
    "buffer": f"{BUFFER}; descriptor",
    "signals": SIGNALS,
    "remote": "backends; handle",
    "table": "handle",
    "queue": f"""{QUEUE}; address; connect(address); backend; connected; handle;
        inject(*, error=None, delay=0, stall=False, after=0); put(dst, src, nbytes=None, *, {OFFSETS});
        put_signal(dst, src, signals, nbytes=None, *, index=0, add=1, {OFFSETS});
        signal(signals, add=1, *, index=0, stream=None); get(dst, src, nbytes=None, *, {OFFSETS});
        send(src, nbytes=None, *, src_offset=0, stream=None); recv(dst, nbytes=None, *, dst_offset=0, stream=None)""",
    "channel": """address; connect(address); send(message, *, timeout=None); recv(*, timeout=None); close(); closed;
        max_message; depth""",
    "team": """rank; size; device; closed; close(); alloc(shape, dtype="uint8", *, memory="auto"); register(array);
        signals(n); queue(rank, index=0); barrier(stream=None); all_reduce(x, op="sum", stream=None);
        all_gather(x, stream=None); broadcast(x, root=0, stream=None);
        all_to_all(dst, src, send_counts, recv_counts, stream=None); dead; rejoin(rank); check(); handle""",
    "shared": f"{BUFFER}; on(rank)",
    "shared_signals": f"{SIGNALS}; on(rank)",
    "eth": f"""{DEVICE}; sender(depth=..., *, mtu=..., first_index=0); now();
        receiver(*, udp_port=..., group=..., vlan=..., ethertype=..., mtu=..., depth=..., first_index=0)""",
    "receiver": f"{QUEUE}; stats(); mtu; filter; stop()",
    "sender": f"{QUEUE}; stats(); mtu",
    "receiver_stats": "received; waiting; ring_full; nic_dropped; too_long",
    "sender_stats": "sent; late",
    "dma": f'{DEVICE}; queue(depth=..., *, engine="auto", first_index=0); file(path, mode="r"); preload()',
    "dma_queue": f"""{QUEUE}; engine; copy(dst, src, nbytes=None, *, {OFFSETS});
        read(dst, file, offset=0, nbytes=None, *, dst_offset=0, stream=None);
        write(file, offset, src, nbytes=None, *, src_offset=0, stream=None)""",
    "file": "path; mode; size; closed; fileno(); route; reason; sync(); close(); __enter__; __exit__",
}

ERRORS = {
    **dict.fromkeys(["ConfigError", "Unavailable", "CompileError", "QueueError", "KernelError"], ("Error",)),
    "WaitTimeout": ("QueueError", TimeoutError),
    "TeamError": ("QueueError",),
    "FileError": ("Error", OSError),
    "UsageError": ("Error", ValueError),
    "WireError": ("UsageError",),
    "FallbackWarning": (Warning,),
}

# Between them these have every option. They are parsed, and not run.
COMMANDS = [
    "demo",
    "demo FILE --json",
    "info --json",
    "doctor --json",
    "bench",
    "bench all --json --plot F.png --quick",
    "bench write --listen 127.0.0.1:18515 -a -n 100 -q 4 -d mlx5_0:1 -x 3",
    "bench write --connect 127.0.0.1:18515 -s 65536 --perftest",
    "capture F.pcap -o G.pcap -c 9 --udp-port 4991 --group 239.1.2.3 --vlan 7 --ethertype 0x88f7 --mtu 1500 --depth 64",
    "capture F.pcap -o G.pcap --count 9",
    "replay F.pcap G.pcap --flat-out",
    "conformance --backend A --peer-backend B --strict --report F.html --test NAME",
    "conformance --listen 127.0.0.1:18515 --pyverbs mlx5_0:1 --gid-index 3",
    "conformance --connect 127.0.0.1:18515 --soak 600 --seed 1",
    "conformance --family eth --source A --peer B",
    "conformance --family dma",
]

CONFIG = """
executor = "cpu"
timeout = 30
seed = 0
cache_dir = "cache"
rdma = { backend = ["verbs_open"], also = [], require = [], nic = "auto" }
eth = { source = "in.pcap", sink = "out.pcap", backend = "auto", require = [] }
dma = { backend = "auto", require = [] }

[backends]
dma = { files = "pinned", staging_bytes = 1048576, threads = 4 }
doca_sdk = { path = "/opt", doorbell = "no_record", ordering = "ooo_rw", congestion_hint = "01 ff", mtu = 1024 }

[backends.verbs_open]
driver = "soft"
doorbell = "auto"
rings = "host"
flush = "auto"
gid_index = 3
mtu = 1024
pkey = 0x8001
service_level = 0
traffic_class = 0
ack_timeout = 17

[backends.eth]
driver = "auto"
udp = { interface = "lo", hop_limit = 4, socket_buffer = 65536, coalesce = false }
xdp = { mode = "generic", queue = "all", frames = 32768, promiscuous = false }
mlx5 = { doorbell = "cpu", buffers = "host", timing = "card" }
"""


def differences(function, parameters):
    """The ways in which a call that the manual allows would now fail, or mean something else."""
    pinned = inspect.signature(eval(f"lambda {parameters}: None")).parameters
    actual = inspect.signature(function).parameters
    for place, (name, was) in enumerate(pinned.items()):
        now = actual.get(name)
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            if was.kind not in [one.kind for one in actual.values()]:
                yield f"{was} is gone"
        elif not now or now.kind not in (now.POSITIONAL_OR_KEYWORD, was.kind):
            yield f"{name} cannot be passed as before"
        elif was.kind == was.POSITIONAL_OR_KEYWORD and list(actual).index(name) != place:
            yield f"{name} has moved"
        elif was.default is not was.empty and (now.default is now.empty or was.default not in (..., now.default)):
            yield f"{was} is now {now}"
    for name, now in actual.items():
        if name not in pinned and now.default is now.empty and now.kind not in (now.VAR_POSITIONAL, now.VAR_KEYWORD):
            yield f"{name} is new, and has no default"


def broken_promises(owner, table):
    for line in table.split(";"):
        path, parameters = re.fullmatch(r"([\w.]+)(?:\((.*)\))?", " ".join(line.split())).groups()
        found = owner
        try:
            for name in path.split("."):
                found = getattr(found, name)
        except AttributeError:
            yield f"{path} is gone"
            continue
        if parameters is not None:
            yield from (f"{path}: {difference}" for difference in differences(found, parameters))


@pytest.mark.parametrize(
    "changed",
    [
        lambda b, a=1, *, c=2: 0,
        lambda a, b=2, *, c=2: 0,
        lambda a, b=1, *, c: 0,
        lambda a, /, b=1, *, c=2: 0,
        lambda a, *, b=1, c=2: 0,
        lambda a, b=1: 0,
        lambda a, b=1, *, c=2, d: 0,
    ],
)
def test_the_comparison_notices_each_kind_of_break(changed):
    assert list(differences(changed, "a, b=1, *, c=..."))
    assert not list(differences(lambda a, b=1, c=2, d=3, **more: 0, "a, b=1, *, c=..."))


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with contextlib.ExitStack() as stack:
        rdma, dma, writer = (
            stack.enter_context(gpunetio.open(family, executor="cpu", **keywords))
            for family, keywords in (("rdma", {}), ("dma", {}), ("eth", {"sink": folder / "empty.pcap"}))
        )
        writer.sender()
        writer.close()
        eth = stack.enter_context(
            gpunetio.open("eth", executor="cpu", source=folder / "empty.pcap", sink=folder / "out.pcap")
        )
        (team,) = gpunetio.Team.local(1, executor="cpu")
        stack.callback(team.close)
        buffer, receiver, sender = rdma.alloc(8), eth.receiver(), eth.sender()
        yield {
            "rdma": rdma,
            "info": rdma.info,
            "buffer": buffer,
            "signals": rdma.signals(1),
            "queue": rdma.queue(),
            "remote": rdma.attach(buffer.descriptor),
            "table": rdma.table([buffer]),
            "channel": gpunetio.Channel(rdma),
            "team": team,
            "shared": team.alloc(8),
            "shared_signals": team.signals(1),
            "eth": eth,
            "receiver": receiver,
            "sender": sender,
            "receiver_stats": receiver.stats(),
            "sender_stats": sender.stats(),
            "dma": dma,
            "dma_queue": dma.queue(),
            "file": dma.file(folder / "file", "w+"),
        }


@pytest.mark.parametrize("name", MODULES)
def test_a_module_has_its_names(name):
    assert list(broken_promises(importlib.import_module(name), MODULES[name])) == []


@pytest.mark.parametrize("name", OBJECTS)
def test_an_object_has_its_members(objects, name):
    assert list(broken_promises(objects[name], OBJECTS[name])) == []


def test_the_default_depths(objects):
    queues = [*(objects[name] for name in ("queue", "dma_queue", "sender")), objects["team"].queue(0)]
    assert ([queue.depth for queue in queues], objects["receiver"].depth) == ([1024] * 4, 4096)


@pytest.mark.gpu
def test_a_stream_on_a_gpu_has_its_pointer():
    with gpunetio.open("rdma", executor="cuda", gpu=0) as dev:
        stream, other = dev.stream(), dev.stream()
        assert len({0, stream.ptr, other.ptr}) == 3  # CUDA would also accept 0, its default stream
        dev.xp.cuda.runtime.streamSynchronize(stream.ptr)


def test_importing_the_package_alone_gives_eth(run_python):
    assert run_python("import gpunetio; gpunetio.eth.Flow; gpunetio.Team.local").returncode == 0


@pytest.mark.slow
def test_numba_has_its_names():
    pytest.importorskip("numba.cuda.core")
    table = "handles; Status.ok; Status.timeout; Status.aborted; Status.error"
    assert list(broken_promises(importlib.import_module("gpunetio.numba"), table)) == []


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_has_its_bases(name):
    for base in ERRORS[name]:
        assert issubclass(getattr(gpunetio, name), getattr(gpunetio, base) if isinstance(base, str) else base)


def test_errors_carry_their_attributes(objects, tmp_path):
    with pytest.raises(gpunetio.CompileError) as bad_source:
        gpunetio.compile("\nnonsense", objects["rdma"])
    assert (bad_source.value.line, "nonsense" in bad_source.value.log) == (2, True)
    with pytest.raises(gpunetio.WaitTimeout) as late:
        objects["signals"].wait(0, 1, timeout=0)
    assert (late.value.queue, late.value.status) == (None, "timeout")
    with pytest.raises(gpunetio.FileError) as missing:
        objects["dma"].file(tmp_path / "missing")
    assert missing.value.errno == 2


def test_kernels_and_launches_take_their_arguments(objects):
    dev = objects["rdma"]
    source = 'extern "C" __global__ void add(int* sum, int n) { *sum += STEP * n; }'
    module, total = gpunetio.compile(source, dev, defines={"STEP": 2}, options=()), dev.alloc(1, "int32")
    module.add(1, 1, (total, 1)).wait()
    module["add"]((1, 1, 1), (1,), [total, numpy.int32(2)], dev.stream()).wait(60)
    launch = module.add(grid=1, block=1, args=(total, 3), stream=None)
    launch.wait(timeout=None)
    assert (launch.done(), total.read().tolist()) == (True, [12])


def test_a_receive_gives_its_length(objects):
    dev, buffer = objects["rdma"], objects["buffer"]
    a, b = dev.queue(), dev.queue()
    a.connect(b.address)
    b.connect(a.address)
    receive = b.recv(dev.alloc(8), stream=dev.stream())
    a.send(buffer, 5, stream=dev.stream()).wait()
    assert (receive.wait(), receive.nbytes) == (5, 5)


def test_a_permit_and_a_queue_request_have_their_attributes(no_config, install):
    install(backends={"tiny": "gpunetio_tiny:Tiny"})
    tiny, seen = importlib.import_module("gpunetio_tiny"), []

    def queue(self, request):
        with request.executor.current():
            permit = backend.Permit(request.executor)
        seen.append((request.depth, request.first_index, backend.Ring(request).depth))
        seen.append(backend.Permit.find(request.executor, permit.name).key == permit.key)
        permit.close()
        return tiny.Queue(request)

    with pytest.MonkeyPatch.context() as patch, gpunetio.open("rdma", backend="tiny", executor="cpu") as dev:
        patch.setattr(tiny.Device, "queue", queue)
        dev.queue(64)
    assert seen == [(64, 0, 64), True]


def test_each_hook_keeps_its_name_and_arguments():
    calls = hooks.manager().hook
    assert {"family", "candidates"} <= set(calls.gpunetio_rank_candidates.spec.argnames)
    assert "commands" in calls.gpunetio_add_commands.spec.argnames
    assert calls.gpunetio_doctor_checks.has_spec()


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_takes_its_options(line):
    (script,) = metadata.entry_points(group="console_scripts", name="gpunetio")
    parser = importlib.import_module(script.module).build_parser()
    assert callable(parser.parse_args(shlex.split(line)).run)


def test_the_pytest_plugin_takes_its_options(tmp_path):
    command = [sys.executable, "-m", "pytest", "-p", "gpunetio_conformance.plugin", "--help"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=True).stdout
    options = "family backend peer-backend source peer strict report soak seed test include"
    assert set(options.split()) <= set(re.findall(r"--gpunetio-([\w-]+)", shown))


def test_the_config_takes_its_keys(no_config, monkeypatch):
    Path("named.toml").write_text(CONFIG)
    monkeypatch.setenv("GPUNETIO_CONFIG", "named.toml")
    with gpunetio.open("rdma") as dev:
        assert dev.info.driver == "soft"


def test_a_kernel_can_use_each_device_name(objects):
    devices = (objects[family] for family in ("rdma", "eth", "dma"))
    assert callable(gpunetio.compile(Path(__file__).with_name("released.cu"), *devices).released)


def test_the_host_header_is_where_backends_look():
    assert "gpunetio_report_failure" in Path(gpunetio.get_include(), "gpunetio/host.h").read_text()

"""Which NIC a GPU takes, on made-up machines, and what choosing it costs on the ConnectX double."""

import collections
import contextlib
import io
import json
import random

import pytest

import gpunetio
from gpunetio.backend import NicLink, rank_nics
from gpunetio.cli._main import main

from .cards import gpu
from .double import Port
from .machines import GPU, GPU_SLOT, OTHER_ROOT_PORT, SWITCH, Sysfs, below_switch

NESTED = f"{SWITCH}/0000:02:1f.0/0000:60:00.0"  # a second switch, below the GPU's


def nested(port):
    return f"{NESTED}/0000:61:{port:02x}.0/0000:{0x70 + port:02x}:00.0"


class Machine(Sysfs):
    def __init__(self, root):
        super().__init__(root)
        self.ports, self.gpus = [], []

    def port(self, name, slot, rate="400", link="InfiniBand", state="4: ACTIVE"):
        self.nic(name, slot)
        for file, text in {"rate": f"{rate} Gb/sec (4X NDR)", "link_layer": link, "state": state}.items():
            self.write(f"class/infiniband/{name}/ports/1/{file}", text)
        self.ports.append(name)

    def add_gpus(self, *slots):
        for slot in slots:
            self.gpu(slot)
            self.gpus.append(slot.rpartition("/")[2])

    def names(self, part):
        """As a process that is shown only its own GPU finds them."""
        links = [NicLink.of(name) for name in self.ports]
        return [[link.name for link in getattr(rank_nics(one, links), part)] for one in self.gpus]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("SYSFS_PATH", str(tmp_path))
    return Machine(tmp_path)


def test_ports_rank_by_path_then_speed_then_type(machine):
    machine.add_gpus(GPU_SLOT)
    machine.port("far", OTHER_ROOT_PORT, "800")
    machine.port("nested", nested(0), "800")
    machine.port("down", below_switch(0), "800", state="1: DOWN")
    machine.port("slow", below_switch(1), "2.5")
    machine.port("storage", below_switch(2), link="Ethernet")
    machine.port("best", below_switch(3))
    assert machine.names("order") == [["best", "storage", "slow", "down", "nested", "far"]]


def test_gpus_take_different_cards_before_they_share_one_cards_ports(machine):
    machine.add_gpus(below_switch(8), below_switch(9))
    for card in (0, 1):
        for function in (0, 1):
            machine.port(f"{'ab'[card]}{function}", below_switch(card, function))
    assert machine.names("share") == [["a0", "a1"], ["b0", "b1"]]


def test_no_gpu_takes_a_port_that_another_is_nearer_to(machine):
    machine.add_gpus(below_switch(8), nested(8))
    for number in range(2):
        machine.port(f"theirs{number}", nested(number))
    machine.port("free", f"{SWITCH}/0000:02:1e.0/0000:50:00.0/0000:51:00.0/0000:52:00.0")
    assert machine.names("share") == [["free"], ["theirs0", "theirs1"]]


def test_a_dead_card_comes_first_only_if_gpus_must_share_for_lack_of_it(machine):
    machine.port("live", below_switch(0))
    machine.port("no cable", below_switch(0, 1), "10", state="1: DOWN")
    machine.port("dead", below_switch(1), "10", state="1: DOWN")
    machine.add_gpus(below_switch(8))
    assert machine.names("order")[0][0] == "live"
    machine.add_gpus(below_switch(9))
    assert machine.names("order") == [["dead", "live", "no cable"]] * 2


@pytest.mark.parametrize("seed", range(6))
def test_equal_ports_are_shared_evenly_and_none_is_left(machine, seed):
    rng = random.Random(seed)
    gpus, ports = rng.randint(1, 8), rng.randint(1, 8)
    slots = [below_switch(port) for port in rng.sample(range(24), gpus + ports)]
    machine.add_gpus(*slots[:gpus])
    for number, slot in enumerate(slots[gpus:]):
        machine.port(f"nic{number}", slot)
    shares = machine.names("share")
    users = collections.Counter(name for share in shares for name in share)
    assert [order[: len(share)] for order, share in zip(machine.names("order"), shares, strict=True)] == shares
    assert (len(users), users.total()) == (ports, max(gpus, ports))
    assert max(users.values()) - min(users.values()) <= 1
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_an_interface_and_a_slingshot_device_are_found_by_name(machine):
    machine.add_gpus(GPU_SLOT)
    machine.pci(below_switch(0))
    for folder in ("net/eth0", "cxi/cxi0"):
        machine.link(f"class/{folder}/device", f"devices/{below_switch(0)}")
    machine.write("class/net/eth0/speed", 25000)
    found = [(link.path_from(GPU).name, link.gbps) for link in map(NicLink.of, ("eth0", "cxi0", "absent"))]
    assert found == [("SWITCH", 25), ("SWITCH", 0), ("UNKNOWN", 0)]


def eight_cards(lab, down=()):
    slots = {f"mlx5_{number}": (below_switch(number), 0) for number in range(8)}
    devices = {name: [Port(state="down" if name in down else "active")] for name in slots}
    lab.machine(devices, slots=slots, having=[gpu])
    lab.sysfs.gpu(GPU_SLOT)


def test_a_gpu_leaves_the_first_card_to_one_that_cuda_does_not_show(lab):
    eight_cards(lab)
    assert lab.open().nic == "mlx5_0:1"
    lab.sysfs.gpu(below_switch(12))
    assert lab.open().nic == "mlx5_1:1"


def test_of_eight_cards_only_the_chosen_is_opened_and_proved_once(lab):
    eight_cards(lab)
    assert "gpu_doorbell" in lab.open().capabilities
    counts = collections.Counter(line["event"] for line in lab.double.log())
    assert (counts["close"], counts["alloc_pd"]) == (2, 1)  # the first context only reads the port's attributes
    assert max(line["qps"] for line in lab.double.log() if "qps" in line) == 1


def info():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["info", "--json"])
    return {(one["driver"], one["nic"]): one for one in json.loads(output.getvalue())["rdma"]["candidates"]}


def test_info_and_errors_still_tell_of_every_card(lab):
    eight_cards(lab, down=["mlx5_6"])
    found = lab.call(info, GPUNETIO_EXECUTOR="cpu")
    assert found["proxy", "mlx5_6:1"]["reason"] == "The port is down"
    assert "gpu_doorbell" in found["mlx5", "mlx5_7:1"]["capabilities"]
    with pytest.raises(gpunetio.Unavailable) as raised:
        lab.call(open_requiring, "fault_injection", "network")
    assert str(raised.value).count(":1: it lacks the required fault_injection") == 14
    assert str(raised.value).count("The port is down. Check its cable") == 2


def open_requiring(*capabilities):
    gpunetio.open("rdma", executor="cpu", require=capabilities).close()

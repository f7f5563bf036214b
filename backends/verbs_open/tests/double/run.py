"""Runs a command on the ConnectX double: python run.py [knobs] COMMAND... lab.py explains the knobs."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile

from lab import STATES, SWITCHES, Double, Port, missing, roce


def parse():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--devices", type=int, default=1, metavar="N")
    parser.add_argument("--ports", type=int, default=1, metavar="N", help="on each device")
    parser.add_argument("--link", choices=["infiniband", "ethernet"], default="infiniband")
    parser.add_argument("--state", choices=STATES, default="active")
    parser.add_argument("--mtu", type=int, choices=[256, 512, 1024, 2048, 4096], default=4096)
    parser.add_argument(
        "--network",
        action="store_true",
        help="run in a private network, where the first port is Ethernet and is the end `near` of a veth pair",
    )
    parser.add_argument("--network-mtu", type=int, default=1500, metavar="BYTES")
    parser.add_argument("--real-time", action="store_true")
    parser.add_argument("--wait-on-time", action="store_true")
    parser.add_argument("--clock-offset", type=int, metavar="NANOSECONDS")
    parser.add_argument("--fabric", metavar="FOLDER", help="runs that name the same folder reach each other")
    parser.add_argument("--log", metavar="FILE", help="append the log to this file")
    parser.add_argument("--trace", action="store_true", help="also log doorbells and send entries")
    parser.add_argument("--doorbell-pages", type=int, metavar="N")
    parser.add_argument("--memory-limit", type=int, metavar="BYTES")
    parser.add_argument("--ece", metavar="OPTIONS")
    parser.add_argument("--fail", metavar="[COMMAND:]N")
    for name in sorted(SWITCHES):
        parser.add_argument(f"--no-{name.replace('_', '-')}", dest=name, action="store_false")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = vars(parser.parse_args())
    if not options["command"]:
        parser.error("name a command to run")
    return options


def main():
    knobs = parse()
    if remedy := missing():
        return remedy
    command, log, link = knobs.pop("command"), knobs.pop("log"), knobs.pop("link")
    shape = {"state": knobs.pop("state"), "mtu": knobs.pop("mtu")}
    numbers = range(1, knobs.pop("ports") + 1)
    devices = {
        f"mlx5_{index}": [roce(f"10.0.{index}.{n}", **shape) if link == "ethernet" else Port(**shape) for n in numbers]
        for index in range(knobs.pop("devices"))
    }
    network, network_mtu = knobs.pop("network"), knobs.pop("network_mtu")
    with tempfile.TemporaryDirectory(prefix="double-") as folder, contextlib.ExitStack() as made:
        if network:
            from gpunetio_eth.private_network import NEAR, private_network  # the rest needs no package

            made.enter_context(private_network(mtu=network_mtu))
            devices.setdefault("mlx5_0", [])[:1] = [roce(interface=NEAR, **shape)]
        env = os.environ | Double(folder, devices, **knobs).env | {"DOUBLE_LOG": os.path.abspath(log) if log else ""}
        try:
            child = subprocess.Popen(command, env=env)
        except OSError as error:
            return f"cannot run {command[0]}: {error.strerror}"
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal tells the child itself
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        status = child.wait()
        return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())

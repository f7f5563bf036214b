"""Runs a command on the stand-in SDK and the ConnectX double: python run.py [knobs] COMMAND...

lab.py explains the knobs. It fails if the command does, or if the stand-in saw a violation or a leak.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from subprocess import call

sys.path.insert(0, str(Path(__file__).resolve().parents[4]))

from backends.doca_sdk.tests.stand_in.lab import LIBRARIES, SWITCHES, StandIn
from backends.verbs_open.tests.double import lab as double


def parse():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", default=argparse.SUPPRESS)
    parser.add_argument("--without", action="append", default=[], metavar="SYMBOL")
    parser.add_argument("--without-library", choices=LIBRARIES)
    parser.add_argument("--missing-dependency", choices=LIBRARIES)
    parser.add_argument("--fail", metavar="[FUNCTION:]N")
    for name in sorted(SWITCHES):
        parser.add_argument(f"--no-{name.replace('_', '-')}", dest=name, action="store_false")
    parser.add_argument("--log", metavar="FILE", help="copy the stand-in's log to this file")
    parser.add_argument("--double", action="append", default=[], metavar="OPTION", help="as --double=--link=ethernet")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = vars(parser.parse_args())
    if not options["command"]:
        parser.error("name a command to run")
    return options


def main():
    knobs = parse()
    if remedy := double.missing():
        return remedy
    command, log, for_double = knobs.pop("command"), knobs.pop("log"), knobs.pop("double")
    with tempfile.TemporaryDirectory(prefix="stand-in-") as folder:
        try:
            sdk = StandIn(folder, **knobs)
        except ValueError as error:
            return str(error)
        variables = [f"{name}={value}" for name, value in sdk.env.items()]
        status = call(["env", *variables, sys.executable, double.HERE / "run.py", *for_double, *command])
        if log and sdk.log_path.exists():
            shutil.copy(sdk.log_path, log)
        leaks = [f"a {line['made']} was never destroyed" for line in sdk.leaks(exited_only=True)]
        return status or "\n".join(f"stand-in SDK: {fault}" for fault in sdk.violations() + leaks) or 0


if __name__ == "__main__":
    sys.exit(main())

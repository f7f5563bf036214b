"""Finds the source lines of a kernel's fault. csrc/cpu/faults.cpp says where it was in the module."""

import re
import subprocess

from gpunetio._errors import KernelError, RaceError

PLACE = re.compile("\x1e([^\x1e]*)\x1e?")  # a module and offsets in it
RACE = "race: "
LONGEST_LOOKUP = 20  # seconds
MOST_LINES = 4
USERS_SOURCE = re.compile(r".*/gpunetio-\w+/source/")  # the folder in which it was compiled
NOT_THE_USERS = re.compile(r"\?|.*/<\w+>:|.*/include/(gpunetio\w*|c\+\+|cccl)/|/usr/")


def error(subject: str, fault: str) -> KernelError:
    text = PLACE.sub(lambda place: _lines(place[1].split("\x1f")), fault.removeprefix(RACE))
    return (RaceError if fault.startswith(RACE) else KernelError)(f"{subject} failed: {text}.")


def _lines(where: list[str]) -> str:
    if len(where) < 2:
        return ""
    command = ["addr2line", "--inlines", "--exe", *where]
    try:
        found = subprocess.run(command, capture_output=True, errors="replace", timeout=LONGEST_LOOKUP, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return "; with binutils' addr2line installed, this names the line"
    places = re.findall(r"^(.+:[1-9]\d*)", found.stdout, re.MULTILINE)
    own = [USERS_SOURCE.sub("", place) for place in places if not NOT_THE_USERS.match(place)]
    lines = list(dict.fromkeys(own or places[:1]))[:MOST_LINES]
    return f", at {', called from '.join(lines)}" if lines else ""

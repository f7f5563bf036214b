"""Whether a ConnectX's firmware relaxes the order of all its PCIe writes. Only NVIDIA's tools can ask, as root."""

import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence

from gpunetio import Unavailable
from gpunetio.backend import Finding, NicLink

CHECK, SETTING, FORCED, SOUND = "write ordering", "PCI_WR_ORDERING", "force_relax", "per_mkey"
TOOLS = ("mlxconfig", "mstconfig")  # MFT's, and the same from the package mstflint
LONGEST_QUERY = 20  # seconds
DANGER = "a signal can overtake its data"


def write_ordering(nics: Sequence[str], used: str) -> Iterator[Finding]:
    """`used` is the NIC that a device would open."""
    found = next(filter(shutil.which, TOOLS), None)
    tool, sound = found or TOOLS[1], []
    unknown: dict[str, dict[str, str]] = {}  # by cause, each NIC's address
    for nic in nics:
        lineage = NicLink.of(nic).lineage
        address = lineage[-1].name if lineage else ""
        try:
            if not found:
                raise Unavailable("neither mlxconfig nor mstconfig (apt install mstflint) is installed")
            current, next_boot = _query(tool, address)
        except Unavailable as error:
            unknown.setdefault(str(error), {})[nic] = address
            continue
        remedy = f"Run `sudo {tool} -d {address} set {SETTING}=0`"
        if current == FORCED:
            detail = f"The firmware of {nic} has {SETTING}={FORCED}, so {DANGER}."
            yield Finding(CHECK, "failure" if nic == used else "warning", detail, f"{remedy}, and reboot.")
        elif next_boot == FORCED:
            detail = f"From the next boot, the firmware of {nic} has {SETTING}={FORCED}, and {DANGER}."
            yield Finding(CHECK, "warning", detail, f"{remedy}.")
        else:
            sound.append(nic)
    for cause, addresses in unknown.items():
        detail = f"Cannot tell whether the firmware of {', '.join(addresses)} forces relaxed ordering: {cause}."
        command = f"sudo {tool} -d {next(iter(addresses.values())) or 'PCI_ADDRESS'} -e query {SETTING}"
        remedy = f"For each, run `{command}` on the host. It must show {SOUND}: with {FORCED}, {DANGER}."
        yield Finding(CHECK, "warning", detail, remedy)
    if sound:
        yield Finding(CHECK, "ok", f"The firmware of {', '.join(sound)} does not force relaxed ordering.")


def _query(tool: str, address: str) -> tuple[str, str]:
    """The value now, and from the next boot."""
    if not address:
        raise Unavailable("sysfs gives no PCI address")
    command = [tool, "-d", address, "-e", "query", SETTING]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=LONGEST_QUERY
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{tool} gave no answer in {LONGEST_QUERY} s") from None
    except OSError as error:
        raise Unavailable(f"{tool} did not start: {error.strerror}") from None
    output, value = done.stdout + done.stderr, rf"[ \t]+({SOUND}|{FORCED})\(\d\)"
    if row := re.search(SETTING + value * 3, output):  # the default comes first
        return row[2], row[3]
    if f"doesn't support {SETTING}" in output:
        return SOUND, SOUND
    if done.returncode:
        raise Unavailable(f"{tool} failed, as it does without root, in a container and on a virtual function")
    raise Unavailable(f"{tool} showed no current value")

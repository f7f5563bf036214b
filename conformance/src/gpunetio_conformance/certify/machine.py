"""What a report says of the machine."""

import os
import platform
import re
import shlex
import shutil
import sys

from pydantic import BaseModel, ValidationError

from gpunetio_conformance.certify.children import Children
from gpunetio_conformance.facts import Finding, settings

DOCTOR_SECONDS, TOOL_SECONDS = 120, 20
TOOLS = "ibv_devinfo -v", "nvidia-smi", "nvidia-smi topo -m", "dmesg"
KERNEL_LINES, MOST_KERNEL_LINES = re.compile(r"mlx5|infiniband|nvidia|NVRM|DMAR|AMD-Vi|smmu|AER", re.IGNORECASE), 200


class _Doctor(BaseModel):
    findings: list[Finding]


def describe() -> dict[str, str]:
    return {
        "host": platform.node(),
        "linux": platform.release(),
        "architecture": platform.machine(),
        "page_bytes": str(os.sysconf("SC_PAGESIZE")),
        "python": platform.python_version(),
        **settings(),
    }


def ask_doctor(children: Children, variables: dict[str, str]) -> list[Finding]:
    ended = children.run([sys.executable, "-P", "-m", "gpunetio", "doctor", "--json"], DOCTOR_SECONDS, variables)
    with_warnings = re.search(r"^\{.*^\}", ended.output, re.DOTALL | re.MULTILINE)
    try:
        return _Doctor.model_validate_json(with_warnings[0] if with_warnings else "").findings
    except ValidationError:
        if children.interrupted:
            return []
        detail = f"It {'did not finish' if ended.overran else 'gave no findings'}. {ended.output[-500:]}"
        return [Finding(check="doctor", level="failure", detail=detail, remedy="Run `gpunetio doctor` to see why.")]


def ask_tools(children: Children) -> dict[str, str]:
    """Last, so that the kernel's log has what the tests caused."""
    outputs = {}
    for tool in TOOLS:
        words = shlex.split(tool)
        if not shutil.which(words[0]):
            outputs[tool] = "It is not installed."
        elif not children.interrupted:
            ended = children.run(words, TOOL_SECONDS)
            lines = ended.output.splitlines()
            if tool == "dmesg" and ended.status == 0:
                lines = list(filter(KERNEL_LINES.search, lines))[-MOST_KERNEL_LINES:]
            outputs[tool] = "\n".join(lines)
    return outputs

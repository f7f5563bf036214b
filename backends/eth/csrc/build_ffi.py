"""Describes the eth backend's extension to the build hook. Each folder here declares its calls in an api.h."""

from pathlib import Path

HERE = Path(__file__).parent
CORE = "../../../gpunetio_core/src/gpunetio/include/gpunetio"

MODULE = "gpunetio_eth._native"
HEADERS = [
    f"{CORE}/core/abi.h",
    f"{CORE}/eth/abi.h",
    *sorted(HERE.glob("../src/gpunetio_eth/include/gpunetio_eth/*/layout.h")),
    *sorted(HERE.glob("*/api.h"), key=lambda path: (path.parent.name != "host", path)),  # the others build on host's
]
INCLUDE_DIRS = [".", "../src/gpunetio_eth/include", "../../verbs_open/src/gpunetio_verbs_open/include"]

"""Describes the core's extension to the build hook."""

MODULE = "gpunetio._native"
HEADERS = [
    "../src/gpunetio/include/gpunetio/core/abi.h",
    "../src/gpunetio/include/gpunetio/eth/abi.h",
    "../src/gpunetio/include/gpunetio/team/abi.h",
    "../src/gpunetio/include/gpunetio/host.h",
    "native.h",
]
INCLUDE_DIRS = ["."]

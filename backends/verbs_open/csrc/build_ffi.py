"""Describes verbs_open's extension to the build hook."""

MODULE = "gpunetio_verbs_open._native"
HEADERS = [
    "../../../gpunetio_core/src/gpunetio/include/gpunetio/core/abi.h",
    "../src/gpunetio_verbs_open/include/gpunetio_verbs_open/mlx5/layout.h",
    "native.h",
]
INCLUDE_DIRS = [".", "../src/gpunetio_verbs_open/include"]

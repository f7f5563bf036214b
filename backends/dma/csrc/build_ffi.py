"""Describes the dma backend's extension to the build hook."""

CORE = "../../../gpunetio_core/src/gpunetio/include/gpunetio"

MODULE = "gpunetio_dma._native"
HEADERS = [f"{CORE}/core/abi.h", "../src/gpunetio_dma/include/gpunetio_dma/layout.h", "api.h", "baselines.h"]
INCLUDE_DIRS = [".", "../src/gpunetio_dma/include"]

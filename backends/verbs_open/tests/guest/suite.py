"""`gpunetio conformance`, with the same arguments, but four times as fast under emulation."""

import functools
import sys

from gpunetio.kernels import headers
from gpunetio_conformance.__main__ import main

read_headers = headers.included_texts


@functools.cache
def read_once(source, folders):
    """compile() reads every header to find its cache key, twice in most tests. No header changes in a guest."""
    return list(read_headers(source, folders))


if __name__ == "__main__":
    headers.included_texts = lambda source, folders: read_once(source, tuple(folders))
    sys.exit(main())

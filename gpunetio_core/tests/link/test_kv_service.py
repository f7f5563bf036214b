import socket
import sys

import pytest
from gpunetio_core.tests.link.kv_service import model, survive_kills  # noqa: F401


@pytest.mark.slow
def test_the_service_gives_the_tokens_of_one_process_though_workers_are_killed(model):  # noqa: F811
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    survive_kills(model, [sys.executable], [sys.executable], "127.0.0.1", port, "dma")

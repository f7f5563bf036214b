"""Adds `gpunetio limits`."""

import gpunetio
from gpunetio.cli import output
from gpunetio.hooks import hookimpl


@hookimpl
def gpunetio_add_commands(commands):
    parser = commands.add_parser("limits", help="print an rdma device's limits as JSON")
    parser.add_argument("--backend", help="by default, the best one")
    parser.set_defaults(run=run)


def run(arguments):
    with gpunetio.open("rdma", backend=arguments.backend) as dev:
        output.print_json(dict(dev.info.limits))
    return 0

"""Parses the command line, and turns errors into a sentence and an exit status."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

import gpunetio
from gpunetio import hooks
from gpunetio.cli import _demo as demo
from gpunetio.cli import _doctor as doctor
from gpunetio.cli import _explain as explain
from gpunetio.cli import _info as info

FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpunetio",
        description="CUDA kernels that drive the network themselves.",
        epilog="Settings come from GPUNETIO_* variables and gpunetio.toml, as in GPUNETIO_EXECUTOR=cpu.",
    )
    parser.add_argument("--version", action="version", version=f"gpunetio {gpunetio.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (demo, info, doctor, explain):
        module.add_command(commands)
    try:
        hooks.manager().hook.gpunetio_add_commands(commands=commands)
    except (Exception, SystemExit) as error:  # whatever a third party's code raises
        message = f"An add-on raised {error!r} while adding its commands, so some are missing. Mend or uninstall it."
        warnings.warn(message, gpunetio.FallbackWarning, stacklevel=1)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    warnings.formatwarning = lambda message, *_, **__: f"gpunetio: warning: {message}\n"
    try:
        parser = build_parser()
        arguments, unknown = parser.parse_known_args(argv)
        if hasattr(arguments, "extra"):
            arguments.extra = [*arguments.extra, *unknown]
        elif unknown:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        status = int(arguments.run(arguments) or 0)
        sys.stdout.flush()
        return status
    except (gpunetio.ConfigError, gpunetio.UsageError) as error:
        return _fail(error, BAD_USAGE)
    except BrokenPipeError:  # as under `| head`; the interpreter would flush into the pipe again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (gpunetio.Error, OSError) as error:
        return _fail(error, FAILED)
    except KeyboardInterrupt:
        return _fail("interrupted.", INTERRUPTED)


def _fail(message: object, status: int) -> int:
    print(f"gpunetio: {message}", file=sys.stderr)
    return status

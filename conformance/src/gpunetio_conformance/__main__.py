"""`python -m gpunetio_conformance` takes the same arguments as `gpunetio conformance`."""

import argparse
import sys

import gpunetio
from gpunetio_conformance import command


def main() -> int:
    parser = argparse.ArgumentParser("python -m gpunetio_conformance", description=command.HELP, allow_abbrev=False)
    command.add_arguments(parser)
    arguments, extra = parser.parse_known_args()
    arguments.extra = extra
    try:
        return command.run(arguments)
    except gpunetio.Error as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, gpunetio.ConfigError | gpunetio.UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())

import sys

from gpunetio.cli.main import main

sys.exit(main())

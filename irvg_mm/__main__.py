"""Entry point of `python -m irvg_mm`, which is equivalent to the `irvg` command."""

import sys

from irvg_mm.cli.main import main

if __name__ == '__main__':
    sys.exit(main())

"""Equivalent to `irvg publish`."""

import sys

from irvg_mm.cli.main import main

if __name__ == '__main__':
    sys.exit(main(['publish', *sys.argv[1:]]))

"""Equivalent to `irvg test`."""

import sys

from irvg_mm.cli.main import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))

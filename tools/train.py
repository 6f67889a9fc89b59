"""Equivalent to `irvg train`."""

import sys

from irvg_mm.cli.main import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))

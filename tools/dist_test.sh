#!/usr/bin/env bash
# On several machines, set NNODES, NODE_RANK, MASTER_ADDR and PORT.
set -euo pipefail
if (($# < 3)); then
    echo "usage: $0 CONFIG CHECKPOINT GPUS [the flags of test.py]" >&2
    exit 2
fi
source "$(dirname "${BASH_SOURCE[0]}")/python.sh"

exec "$PYTHON" -m irvg_mm.cli.torchrun "$3" "$TOOLS/test.py" "$1" "$2" --launcher pytorch "${@:4}"

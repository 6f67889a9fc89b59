#!/usr/bin/env bash
# On several machines, set NNODES, NODE_RANK, MASTER_ADDR and PORT.
set -euo pipefail
if (($# < 2)); then
    echo "usage: $0 CONFIG GPUS [the flags of train.py]" >&2
    exit 2
fi
source "$(dirname "${BASH_SOURCE[0]}")/python.sh"

exec "$PYTHON" -m irvg_mm.cli.torchrun "$2" "$TOOLS/train.py" "$1" --launcher pytorch "${@:3}"

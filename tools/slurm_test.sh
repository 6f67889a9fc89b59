#!/usr/bin/env bash
# Reads the same variables as slurm_train.sh.
set -euo pipefail
if (($# < 4)); then
    echo "usage: $0 PARTITION JOB_NAME CONFIG CHECKPOINT [the flags of test.py]" >&2
    exit 2
fi
source "$(dirname "${BASH_SOURCE[0]}")/slurm_launch.sh"

launch_job "$1" "$2" test.py "${@:3}"

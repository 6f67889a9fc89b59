#!/usr/bin/env bash
# Reads GPUS, GPUS_PER_NODE, CPUS_PER_TASK, SRUN_ARGS and PORT.
set -euo pipefail
if (($# < 4)) || [[ $4 == -* ]]; then
    echo "usage: $0 PARTITION JOB_NAME CONFIG WORK_DIR [the flags of train.py]" >&2
    exit 2
fi
source "$(dirname "${BASH_SOURCE[0]}")/slurm_launch.sh"

launch_job "$1" "$2" train.py "$3" --work-dir "$4" "${@:5}"

#!/usr/bin/env bash
# Trains across time limits: saves shortly before each limit, and requeues the job.
#
#   sbatch [sbatch's flags] tools/train.sbatch CONFIG [the flags of train.py]
#
# Submit it with irvg_mm's environment active. Flags given to sbatch override those below.
#SBATCH --job-name=irvg
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=5
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
if (($# < 1)) || [[ -z ${SLURM_JOB_ID:-} ]]; then
    echo "usage: sbatch train.sbatch CONFIG [the flags of train.py]" >&2
    exit 2
fi

# --signal reaches only the ranks. If this shell also receives SIGTERM, the job was canceled, or
# Slurm is already requeuing it.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# Killing the other ranks as soon as one has stopped would hide their status of 143.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=120 \
    "${PYTHON:-python}" -u -m irvg_mm train --resume --launcher slurm "$@"
status=$?

if ((status == 143)) && ! $ended_by_slurm; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

# Sourced by slurm_train.sh and slurm_test.sh.
source "$(dirname "${BASH_SOURCE[0]}")/python.sh"

# launch_job PARTITION JOB_NAME SCRIPT [script arguments]
launch_job() {
    local gpus=${GPUS:-8} srun_args
    local per_node=${GPUS_PER_NODE:-$((gpus < 8 ? gpus : 8))}
    read -ra srun_args <<<"${SRUN_ARGS:-}"
    # Jobs that share a node need different ports.
    export MASTER_PORT=${MASTER_PORT:-${PORT:-$((20000 + RANDOM % 10000))}}
    exec srun --partition="$1" --job-name="$2" --gres="gpu:$per_node" --ntasks="$gpus" \
        --ntasks-per-node="$per_node" --cpus-per-task="${CPUS_PER_TASK:-5}" --kill-on-bad-exit=1 \
        ${srun_args[@]+"${srun_args[@]}"} "$PYTHON" -u "$TOOLS/$3" --launcher slurm "${@:4}"
}

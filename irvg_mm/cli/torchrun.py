"""`python -m irvg_mm.cli.torchrun PROCESSES SCRIPT ...`: torchrun, for the `dist_*.sh` scripts.

torchrun reports every failure and signal as a traceback and exit status 1. This wrapper returns the
status of the ranks, so that a job scheduler can distinguish a graceful stop from a failure.
"""

import os
import signal
import sys
from collections.abc import Sequence

from irvg_mm.errors import SIGNAL_EXIT_STATUS_OFFSET, InputError

# For each flag, the environment variable that MMDetection's scripts use, and its default.
_FLAG_VARIABLES = {
    '--nnodes': ('NNODES', '1'),
    '--node_rank': ('NODE_RANK', '0'),
    '--master_addr': ('MASTER_ADDR', '127.0.0.1'),
    '--master_port': ('PORT', '29500'),
}
# The ranks need time to finish a step and save. torchrun would kill them after 30 seconds.
_SHUTDOWN_TIMEOUT_SECONDS = 300


def main(argv: Sequence[str]) -> int:
    """Launch `argv`, a process count followed by a script command, and return its exit status."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    process_count, *command = argv
    if not (process_count.isdecimal() and int(process_count)):
        print(f'irvg: error: GPUS must be at least 1, got {process_count!r}', file=sys.stderr)
        return InputError.exit_status
    os.environ.setdefault('TORCH_ELASTIC_SHUTDOWN_TIMEOUT', str(_SHUTDOWN_TIMEOUT_SECONDS))
    if int(process_count) > 1:
        os.environ.setdefault('OMP_NUM_THREADS', '1')
    flags = [
        f'{flag}={os.environ.get(name) or default}'
        for flag, (name, default) in _FLAG_VARIABLES.items()
    ]
    try:
        run.run(run.parse_args([*flags, f'--nproc_per_node={process_count}', *command]))
    except SignalException as error:
        return SIGNAL_EXIT_STATUS_OFFSET + error.sigval
    except ChildFailedError as error:
        status = error.get_first_failure()[1].exitcode
        return SIGNAL_EXIT_STATUS_OFFSET - status if status < 0 else status
    return 0


if __name__ == '__main__':
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:  # before torchrun has installed its handler
        sys.exit(SIGNAL_EXIT_STATUS_OFFSET + signal.SIGINT)

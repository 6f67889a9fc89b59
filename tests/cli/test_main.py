import subprocess
import sys

# Replaces `irvg predict` with a command that registers an exit handler and an object's finalizer.
SCRIPT = """
import atexit, sys
from irvg_mm.cli import predict
from irvg_mm.cli.main import main

class Finalizer:
    def __del__(self):
        print('teardown')

def run(args):
    predict.finalizer = Finalizer()
    atexit.register(print, 'exit handler')
    atexit.register(print, 'warning', file=sys.stderr)
    return 3

predict.run = run
sys.exit(main({argv}))
"""


def run_script(argv):
    command = [sys.executable, '-c', SCRIPT.format(argv=argv), 'predict']
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode, result.stdout.splitlines(), result.stderr.splitlines()


def test_predict_entry_point_runs_exit_handlers_and_skips_teardown():
    assert run_script(None) == (3, ['exit handler'], ['warning'])


def test_main_with_argv_leaves_interpreter_exit_unchanged():
    assert run_script(['predict']) == (3, ['exit handler', 'teardown'], ['warning'])

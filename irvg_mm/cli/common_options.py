"""Options that several commands share: the config, as in MMDetection's tools, and the model."""

import argparse
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, override

from irvg_mm.errors import InputError

if TYPE_CHECKING:
    from mmengine.config import Config

    from irvg_mm.apis.inferencer import GroundingInferencer

# The keys of `deployment.runtimes.RUNTIMES`, repeated because that module imports torch.
RUNTIME_NAMES = ('onnxruntime', 'openvino')


def add_config_options(parser: argparse.ArgumentParser) -> None:
    """Add the config path and `--cfg-options` to `parser`."""
    parser.add_argument('config', help='a config file')
    add_config_overrides(parser)
    parser.set_defaults(work_dir=None, launcher='none', local_rank=0, compile=False)


def add_config_overrides(parser: argparse.ArgumentParser) -> None:
    """Add `--cfg-options` to `parser`."""
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='override settings, as in train_dataloader.batch_size=8 or key="[a,b]"',
    )


def add_speed_options(parser: argparse._ActionsContainer) -> None:
    """Add `--amp`, `--compile` and `--cuda-graphs` to `parser`."""
    parser.add_argument(
        '--amp', action='store_true', help='mixed precision: bf16, or fp16 on a pre-bf16 GPU'
    )
    compile_group = parser.add_mutually_exclusive_group()
    compile_group.add_argument(
        '--compile', action='store_true', help='use torch.compile; slow to start'
    )
    compile_group.add_argument(
        '--cuda-graphs',
        dest='compile',
        action='store_const',
        const={'mode': 'reduce-overhead'},
        default=False,
        help='use torch.compile with CUDA graphs',
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `train` and `test` share to `parser`."""
    add_config_options(parser)
    add_speed_options(parser)
    parser.add_argument('--work-dir', help='output directory (default: work_dirs/<config name>)')
    parser.add_argument('--launcher', choices=['none', 'pytorch', 'slurm', 'mpi'], default='none')
    parser.add_argument('--local_rank', '--local-rank', type=int, default=0, help=argparse.SUPPRESS)


def parse_config_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Parse `args.cfg_options` into values by dotted key."""
    from irvg_mm.compat import parse_cfg_option_value

    overrides = {}
    for option in args.cfg_options:
        key, separator, value = option.partition('=')
        try:
            if not (key and separator):
                raise ValueError('expected KEY=VALUE')
            overrides[key] = parse_cfg_option_value(value)
        except (ValueError, AssertionError) as error:
            raise InputError(f'--cfg-options {option}: {error}') from None
    return overrides


def load_config_from_args(args: argparse.Namespace) -> 'Config':
    """Load `args.config` with the overrides from the other options."""
    from irvg_mm.apis.config import load_config

    os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    overrides = parse_config_overrides(args)
    if args.work_dir:
        overrides['work_dir'] = args.work_dir
    if args.overwrite:
        overrides['overwrite'] = True
    if args.compile:
        overrides['compile'] = args.compile
    return load_config(args.config, overrides | {'launcher': args.launcher})


class StoreOnce(argparse.Action):
    """Like the `store` action, but rejects a second value instead of keeping the last one."""

    @override
    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        if (previous := getattr(namespace, self.dest)) not in (None, values):
            raise _make_multiple_values_error(self.option_strings[0], previous, values)
        setattr(namespace, self.dest, values)


def add_inferencer_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `load_inferencer` reads."""
    parser.add_argument(
        '--model',
        action=StoreOnce,
        metavar='NAME|FILE',
        help='model zoo name, file, URL or export directory (default: starter)',
    )
    parser.add_argument(
        '--runtime',
        choices=RUNTIME_NAMES,
        help='runtime for an export (default: openvino on a CPU if installed, else onnxruntime)',
    )
    add_device_and_import_arguments(parser)
    add_speed_options(parser)


def add_device_and_import_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--device` and `--import`."""
    parser.add_argument('--device', help='such as cpu or cuda:1 (default: a GPU if available)')
    add_import_argument(parser)


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--import`, which `import_custom_modules` reads."""
    parser.add_argument(
        '--import',
        dest='imports',
        action='append',
        default=[],
        metavar='MODULE|FILE',
        help='module or Python file that registers a custom model component',
    )


def check_single_match(flag: str, value: str | None, positionals: Iterable[str]) -> None:
    """Raise `InputError` if one of `positionals` has the same suffix as the `value` of `flag`.

    When a shell glob matches several files, all but the first become positional arguments.
    """
    if value and (suffix := PurePath(value).suffix.lower()):
        for argument in positionals:
            if argument.lower().endswith(suffix):
                raise _make_multiple_values_error(flag, value, argument)


def check_model_arguments(args: argparse.Namespace, positionals: Sequence[str]) -> None:
    """Raise `InputError` if `positionals` contains a value meant for `--model` or `--import`."""
    for argument in positionals:
        is_model_file = argument.lower().endswith(('.pth', '.pt'))
        if args.model and (is_model_file or _is_sibling_export(args.model, argument)):
            raise _make_multiple_values_error('--model', args.model, argument)
        if is_model_file:
            raise InputError(f'{argument}: the argument is a model file; put --model before it')
    for name in args.imports:
        if name.endswith('.py'):
            check_single_match('each --import', name, positionals)


def import_custom_modules(args: argparse.Namespace) -> None:
    """Import the value of each `--import`."""
    from irvg_mm.cli.importing import import_user_module

    for name in args.imports:
        import_user_module(name)


def load_inferencer(args: argparse.Namespace) -> 'GroundingInferencer':
    """Build an inferencer from the arguments of `add_inferencer_arguments`."""
    from irvg_mm.apis.inferencer import GroundingInferencer

    import_custom_modules(args)
    inferencer = GroundingInferencer(
        args.model, device=args.device, amp=args.amp, compile=args.compile, runtime=args.runtime
    )
    if not inferencer.model.judges_presence:
        print(
            'note: this model was trained without absent targets, so it does not predict presence '
            'and always returns a box',
            file=sys.stderr,
        )
    return inferencer


def _is_sibling_export(model: str, path: str) -> bool:
    """Return whether `path` is an export in the same parent directory as the export `model`."""
    manifests = Path(model).parent.glob('*/export.json') if Path(model).is_dir() else ()
    return Path(path, 'export.json') in manifests


def _make_multiple_values_error(flag: str, first: str, second: str) -> InputError:
    return InputError(
        f'{flag} takes one value, got {first} and {second}; '
        'if a glob pattern matched both, pass only one of them'
    )

"""Fine-tunes the starter on custom classes: builds a config, trains, publishes and evaluates."""

import gc
import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from mmengine.config import Config

from irvg_mm.apis.config import iter_config_inputs, load_config
from irvg_mm.apis.finetune_data import FinetuneData, prepare_data
from irvg_mm.apis.inferencer import DEFAULT_MODEL, GroundingInferencer
from irvg_mm.apis.model_card import PredictionPairs, predict_records
from irvg_mm.apis.model_zoo import locate_model
from irvg_mm.apis.publish import publish_model
from irvg_mm.apis.train import train
from irvg_mm.checkpoint.io import compute_file_sha256, read_model_file
from irvg_mm.checkpoint.registry import get_registered_class
from irvg_mm.checkpoint.spec import build_from_spec
from irvg_mm.compat import dump_config
from irvg_mm.engine.checkpoint_manager import lock_directory, read_last_checkpoint_path
from irvg_mm.errors import InputError, TrainingStoppedError
from irvg_mm.language.class_names import get_record_class
from irvg_mm.models.utils.weights import is_hub_name
from irvg_mm.records import compute_metrics, photo_path, read_records, write_records
from irvg_mm.records.io import iter_input_paths
from irvg_mm.records.metrics import Metrics
from irvg_mm.records.tables import format_table
from irvg_mm.utils.fileio import (
    OutputFile,
    atomic_write,
    has_embedded_checksum,
    is_regular_file,
    make_checksummed_output,
    validate_output_paths,
    write_checksum_file,
)
from irvg_mm.visualization.report import check_report_path, write_report

_CONFIG_TEMPLATE = 'irvg_mm::irvg_plus/irvg-plus_owlvit_siglip2_finetune.py'
_CONFIG_FILE = 'config.py'
_COMMAND_NAME = 'finetune'  # recorded in the checksum files of the outputs
_DIGEST_LENGTH = 16

_PATCH_SIZE = 32  # OWL-ViT predicts one box per patch.
_CANVAS_MARGIN = 2 * _PATCH_SIZE  # The canvas is this much larger than the tower's input.
_MAX_INPUT_SIZE = 960
_MIN_BOX_SIZE_IN_PATCHES = 1.15
_TARGET_SAMPLE_COUNT = 2400  # training images times epochs
_MIN_EPOCHS = 8
_MAX_EPOCHS = 60

_MAX_LOGGED_CLASSES = 20
_COMPONENT_METRICS = ('acc', 't_acc', 'r_fad')
_SUMMARY_METRICS = (*_COMPONENT_METRICS, 'r_mix')
_MIN_USABLE_ACCURACY = 70  # percent; the summary reports a lower component metric as 'weak'
_RECOMMENDED_IMAGES_PER_CLASS = 30
_NO_CLASS = '(no class)'

_LOGGER = logging.getLogger(__name__)


class FinetuneResult(NamedTuple):
    """The `path` of the fine-tuned model, and a `summary` of its test metrics for display."""

    path: Path
    summary: str


def finetune(
    files: Sequence[str | Path],
    output: str | Path,
    *,
    model: str | Path = DEFAULT_MODEL,
    work_dir: str | Path | None = None,
    image_root: str | Path | None = None,
    group_key: str | None = None,
    seed: int = 0,
    report: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    log: Callable[[str], None] = _LOGGER.info,
) -> FinetuneResult:
    """Fine-tune a model on records. Repeating an interrupted call resumes its training.

    It resumes only if the records, the images, the initial model and the options are unchanged.

    Args:
        files: The records files.
        output: The `.pth` file to write.
        model: The initial model, which must have the starter's architecture.
        work_dir: For the config, splits, checkpoints and cache. Defaults to `<output stem>-work`.
        image_root: The base of relative image paths. Defaults to each file's directory.
        group_key: Records with the same value of this key go to the same split.
        seed: The seed for the split and for training.
        report: An HTML file to write, which compares both models on the test split.
        overrides: Config values by dotted key.
        overwrite: Replace files that this function did not write, except for inputs.
        log: Called with each progress message.
    """
    output = Path(output).expanduser()
    if output.suffix != '.pth':
        raise InputError(f'{output}: the output must be a file name that ends in .pth')
    report = Path(report).expanduser() if report else None
    if report:
        check_report_path(report)
    work_dir = Path(work_dir or output.with_name(f'{output.stem}-work')).expanduser().resolve()
    model_path = locate_model(model)
    data = prepare_data(files, image_root, group_key, seed)
    spec = read_model_file(model_path)['meta'].get('spec')
    build_from_spec(spec, str(model))  # Validates the spec: a config built from it can run code.
    load_from = str(model_path.resolve()) if Path(model).expanduser().is_file() else str(model)
    overrides = {'randomness.seed': seed, **(overrides or {})}
    config = _build_config(data, load_from, spec, work_dir, overrides)

    run_files = _serialize_run_files(work_dir, data, config, image_root)
    outputs = [make_checksummed_output(path, _COMMAND_NAME) for path in (output, *run_files)]
    outputs += [OutputFile(report, has_embedded_checksum)] if report else []
    input_paths = chain([model_path], *(iter_input_paths(file, image_root) for file in files))
    validate_output_paths(outputs, input_paths, overwrite)
    input_size = config.model.image_encoder.size
    with _lock_outputs(output, work_dir):
        log(_format_run_settings(data, input_size, work_dir))
        for path, contents in run_files.items():
            _write_output(path, contents)
        checkpoint_path = _run_training(work_dir, log)

        log('publishing the model, and evaluating it before and after fine-tuning')
        test_path = work_dir / 'test.jsonl'
        base_pairs = predict_records(GroundingInferencer(model), list(read_records(test_path)))
        tower_source = config.model.image_encoder.pretrained
        publication = publish_model(
            checkpoint_path,
            work_dir / 'published' / output.name,
            tests=[test_path],
            leave_out_frozen=bool(tower_source) and is_hub_name(str(tower_source)),
            overwrite=overwrite,
        )
        _write_output(output, publication.path.read_bytes())
    # Use the input records: those of `test_path` have absolute paths, which a report would leak.
    test_records = list(chain.from_iterable(data.splits['test']))
    base_pairs, tuned_pairs = (
        [(record, prediction) for record, (_, prediction) in zip(test_records, pairs, strict=True)]
        for pairs in (base_pairs, publication.evaluations[0].pairs)
    )
    summary = format_summary(data, input_size, base_pairs, tuned_pairs)
    notes = [f'{Path(model).name} (before) and {output.name} (after) on held-out images.']
    if 'classes' in spec['model']:
        notes.append(
            f'If {Path(model).name} was trained on these images, both results are inflated.'
        )
        summary += f'\n{notes[-1]}'
    if report:
        runs = {'before': base_pairs, 'after': tuned_pairs}
        title = f'Fine-tuning {output.name}'
        write_report(report, runs, image_root=image_root, title=title, notes=notes)
    return FinetuneResult(output, summary)


def select_input_size(data: FinetuneData, min_size: int) -> int:
    """Return the smallest size >= `min_size` at which 75% of the boxes slightly exceed a patch."""
    box_sizes = list(chain.from_iterable(data.box_sizes.values()))
    lower_quartile = quantiles(box_sizes, n=4, method='inclusive')[0] if len(box_sizes) > 1 else 1
    size = _PATCH_SIZE * math.ceil(_MIN_BOX_SIZE_IN_PATCHES / lower_quartile)
    return max(min(size, _MAX_INPUT_SIZE), min_size)


def _build_config(
    data: FinetuneData,
    load_from: str,
    spec: Mapping[str, Any],
    work_dir: Path,
    overrides: Mapping[str, Any],
) -> Config:
    """Fill in the config template from `data` and the validated `spec` of `load_from`."""
    base_cfg = spec['model']
    if not str(base_cfg['image_encoder']['type']).endswith('OpenRegionEncoder'):
        raise InputError(
            f"{load_from}: irvg finetune requires a model with the starter's architecture; "
            'to fine-tune another model, set it as load_from in a config for irvg train'
        )
    config = load_config(_CONFIG_TEMPLATE)
    template_cfg = config.model
    towers = {
        key: _remove_stored_options(base_cfg[key], get_registered_class(base_cfg[key]))
        for key in ('image_encoder', 'text_encoder')
    }
    config.model = {**base_cfg, **towers, 'type': template_cfg.type, 'classes': data.classes}
    image_encoder = config.model.image_encoder
    image_encoder.setdefault('detailer', template_cfg.image_encoder.detailer)
    default_size = select_input_size(data, image_encoder.size)
    image_encoder.size = overrides.get('model.image_encoder.size', default_size)
    if not isinstance(image_encoder.size, int):
        raise InputError(f'model.image_encoder.size must be an integer, got {image_encoder.size!r}')
    canvas_size = max(base_cfg['data_preprocessor']['canvas'], image_encoder.size + _CANVAS_MARGIN)
    config.model.data_preprocessor.update(canvas=canvas_size, decode_side=canvas_size)
    for split in ('train', 'val', 'test'):
        dataset = config[f'{split}_dataloader'].dataset
        dataset.data_root, dataset.pipeline[0].size = str(work_dir), canvas_size
        if split != 'test':
            dataset.classes = data.classes
    epoch_count = math.ceil(_TARGET_SAMPLE_COUNT / len(data.splits['train']))
    config.train_cfg.max_epochs = min(max(epoch_count, _MIN_EPOCHS), _MAX_EPOCHS)
    config.update(load_from=load_from, work_dir=str(work_dir))
    config.merge_from_dict(dict(overrides))
    return config


def _remove_stored_options(options: Mapping[str, Any], tower_class: type | None) -> dict[str, Any]:
    """Drop the options that the runner restores from `load_from`; a tokenizer takes megabytes."""
    stored_names = getattr(tower_class, 'stored_options', ()) if options.get('pretrained') else ()
    inner_towers = getattr(tower_class, 'inner_towers', {})
    return {
        key: _remove_stored_options(value, inner_towers[key]) if key in inner_towers else value
        for key, value in options.items()
        if key not in stored_names
    }


def _serialize_run_files(
    work_dir: Path, data: FinetuneData, config: Config, image_root: str | Path | None
) -> dict[Path, bytes]:
    contents = {work_dir / _CONFIG_FILE: dump_config(config).encode()}
    with TemporaryDirectory() as staging_directory:
        for split, images in data.splits.items():
            records = (
                replace(record, image=str(photo_path(record, image_root).resolve()))
                for record in chain.from_iterable(images)
            )
            write_records(Path(staging_directory, split), records)
            contents[work_dir / f'{split}.jsonl'] = Path(staging_directory, split).read_bytes()
    return contents


@contextmanager
def _lock_outputs(output: Path, work_dir: Path) -> Iterator[None]:
    """Exclude other runs from `output` and from `work_dir`, which runs may choose independently."""
    target = output.resolve()
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(target.with_name(f'.{target.name}.lock'), blocking=False))
            work_dir.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_directory(work_dir))
        except Timeout:
            raise InputError(f'{output}: locked by another run; specify another output') from None
        except OSError as error:
            raise InputError(f'{error.filename}: cannot write: {error.strerror}') from None
        yield


def _write_output(path: Path, contents: bytes) -> None:
    with atomic_write(path, 'wb') as file:
        file.write(contents)
    write_checksum_file(path, _COMMAND_NAME)


def _run_training(work_dir: Path, log: Callable[[str], None]) -> Path:
    """Train the config in `work_dir`, and return the path of the final checkpoint.

    The run's directory is named by the digest of its inputs, so it resumes no other checkpoint.
    """
    config = load_config(work_dir / _CONFIG_FILE)
    run_directory = work_dir / f'run_{_compute_inputs_digest(config)}'
    config.update(work_dir=str(run_directory), resume='auto', log_level='ERROR')
    for hook in config.custom_hooks:
        if hook['type'] == 'FeatureCacheHook':  # Entries are keyed by content, so runs share them.
            hook.setdefault('folder', str(work_dir / 'feature_cache'))
    config.custom_hooks.append({'type': 'ProgressBarHook'})
    try:
        train(config)
    except TrainingStoppedError as error:
        error.args = ('stopped after saving a checkpoint; run the same command to resume',)
        raise
    other_runs = (work_dir.glob(pattern) for pattern in ('run_*/', 'epoch_*.pth', 'iter_*.pth'))
    for path in sorted({*chain(*other_runs)} - {run_directory}):
        log(f'{path} is from another run, and this model does not need it')
    gc.collect()  # The runner holds gigabytes in reference cycles.
    return read_last_checkpoint_path(run_directory)


def _compute_inputs_digest(config: Config) -> str:
    """Hash the whole contents of the config file, its records, its images and its weights."""
    paths = [*iter_config_inputs(config, 'train'), locate_model(config.load_from)]
    if dense_encoder_source := config.model.image_encoder.detailer.get('pretrained'):
        paths += Path(dense_encoder_source).expanduser().glob('*')  # empty for a hub name
    digest = hashlib.sha256()
    for path in sorted({Path(path).resolve() for path in paths if is_regular_file(path)}):
        digest.update(compute_file_sha256(path).encode())
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _format_run_settings(data: FinetuneData, input_size: int, work_dir: Path) -> str:
    train_count, calibration_count, test_count = map(len, data.splits.values())
    class_list = ', '.join(map(repr, data.classes[:_MAX_LOGGED_CLASSES]))
    if len(data.classes) > _MAX_LOGGED_CLASSES:
        class_list += f' and {len(data.classes) - _MAX_LOGGED_CLASSES:,} more'
    return (
        f'training {class_list} on {train_count:,} images at {input_size} pixels; holding out '
        f'{calibration_count} for calibration and {test_count} for testing\n'
        f'writing the config and the checkpoint to {work_dir}'
    )


def format_summary(
    data: FinetuneData, input_size: int, base_pairs: PredictionPairs, tuned_pairs: PredictionPairs
) -> str:
    """Tabulate the test metrics per class, and diagnose each class with low accuracy.

    `base_pairs` and `tuned_pairs` are the predictions before and after fine-tuning, for the same
    records in the same order. `input_size` is in pixels.
    """
    indices_by_class = defaultdict(list)
    for index, (record, _) in enumerate(tuned_pairs):
        indices_by_class[get_record_class(record, data.classes) or _NO_CLASS].append(index)
    rows = []

    def add_row(name: str, image_count: int, indices: Sequence[int]) -> tuple[Metrics, Metrics]:
        base_metrics, tuned_metrics = (
            compute_metrics([pairs[index] for index in indices]) if indices else {}
            for pairs in (base_pairs, tuned_pairs)
        )
        changes = [
            _format_change(base_metrics.get(key), tuned_metrics.get(key))
            for key in _SUMMARY_METRICS
        ]
        rows.append([name, f'{image_count:,}', f'{len(indices):,}', *changes])
        return base_metrics, tuned_metrics

    overall_metrics = add_row('all', len(data.splits['train']), range(len(tuned_pairs)))
    findings = [_format_conclusion(*overall_metrics)]
    for name in data.classes:
        _, metrics = add_row(name, data.image_counts[name], indices_by_class[name])
        if metrics.get('acc') is None or _has_low_accuracy(metrics):
            pixel_sizes = [input_size * size for size in data.box_sizes[name]]
            findings.append(_diagnose_class(name, metrics, data.image_counts[name], pixel_sizes))
    if indices_by_class[_NO_CLASS]:
        add_row(_NO_CLASS, 0, indices_by_class[_NO_CLASS])
    headers = ['class', 'train images', 'test records', *_SUMMARY_METRICS]
    title = f'Before and after fine-tuning, on {len(data.splits["test"])} held-out images:'
    return '\n'.join([title, '', format_table(headers, rows, markdown=False), '', *findings])


def _format_change(base_value: float | None, tuned_value: float | None) -> str:
    if base_value is None or tuned_value is None:
        return '-'
    return f'{base_value:.0f} to {tuned_value:.0f}'


def _has_low_accuracy(metrics: Metrics) -> bool:
    values = map(metrics.get, _COMPONENT_METRICS)
    return any(value is not None and value < _MIN_USABLE_ACCURACY for value in values)


def _format_conclusion(base_metrics: Metrics, tuned_metrics: Metrics) -> str:
    base_r_mix, tuned_r_mix = base_metrics['r_mix'], tuned_metrics['r_mix']
    change = f'{tuned_r_mix:.0f}% of the predictions are correct, against {base_r_mix:.0f}% before.'
    if tuned_r_mix <= base_r_mix:
        return f'The result is no better than the initial model: {change}'
    return f'The result is {"weak" if _has_low_accuracy(tuned_metrics) else "usable"}: {change}'


def _diagnose_class(name: str, metrics: Metrics, image_count: int, box_sizes: list[float]) -> str:
    """Explain a class's low or unmeasured accuracy. `box_sizes` are in input pixels."""
    is_tested = metrics.get('acc') is not None
    reasons = []
    if image_count < _RECOMMENDED_IMAGES_PER_CLASS:
        noun = 'image' if image_count == 1 else 'images'
        reasons.append(f'the class has only {image_count} training {noun}, so label more')
    if box_sizes and median(box_sizes) < _PATCH_SIZE:
        reasons.append(
            f'its objects are too small, about {median(box_sizes):.0f} pixels at the input size, '
            'so use closer views or split the images into tiles'
        )
    if is_tested and not reasons:
        reasons.append('image count and object size are sufficient, so check for labeling errors')
    status = 'is weak' if is_tested else 'has no target in the test split'
    explanation = f': {"; ".join(reasons)}' if reasons else ''
    return f'- "{name}" {status}{explanation}.'

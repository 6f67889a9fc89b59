"""Trains and tests the model of a config."""

import copy
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, cast

import torch
from mmdet.registry import RUNNERS
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.registry import DefaultScope
from mmengine.runner import Runner

import irvg_mm.engine  # noqa: F401  (registers the runner, the loops and the hooks)
from irvg_mm.apis.config import convert_config_errors, iter_config_inputs
from irvg_mm.apis.model_zoo import locate_model
from irvg_mm.datasets import GroundingDataset
from irvg_mm.engine.dataset_summary import summarize_dataset
from irvg_mm.engine.runner.dataloader import build_split_dataloader
from irvg_mm.errors import InputError
from irvg_mm.evaluation import GroundingMetric
from irvg_mm.evaluation.metrics_file import archive_metrics, make_metrics_output, write_metrics
from irvg_mm.models.utils.device import get_amp_dtype
from irvg_mm.records.intervals import add_intervals
from irvg_mm.records.io import make_predictions_output
from irvg_mm.records.metrics import (
    EvaluationResults,
    check_group_key,
    get_group_value,
    parse_group_keys,
)
from irvg_mm.utils.fileio import OutputFile, has_embedded_checksum, validate_output_paths
from irvg_mm.visualization.drawing import get_visualization_output
from irvg_mm.visualization.report import write_report

_MAX_REASON_CHARS = 300


def build_runner(config: Config) -> Runner:
    """Build the runner of `config`. Its `work_dir` defaults to `work_dirs/<config name>`."""
    config = copy.deepcopy(config)
    _replace_mmengine_defaults(config)
    if any(metric_cfg.get('calibrate') for metric_cfg in _get_metric_cfgs(config, 'test')):
        raise InputError(f'{config.filename}: test_evaluator must not calibrate on the test set')
    if config.get('load_from') and config.get('resume') is not True:
        config.load_from = _resolve_load_from(config)
    config.work_dir = _get_work_dir(config)
    for metric_cfg in (*_get_metric_cfgs(config, 'val'), *_get_metric_cfgs(config, 'test')):
        if metric_cfg.get('out_file') and config.get('overwrite'):
            metric_cfg['overwrite'] = True
    with convert_config_errors(config):
        try:
            return RUNNERS.build(config)
        except InputError:
            raise
        except (ValueError, AssertionError) as error:  # the config is the only input so far
            raise InputError(f'{config.filename}: {str(error)[:_MAX_REASON_CHARS]}') from error


def train(config: Config) -> Runner:
    """Train the model of `config`, and return the runner."""
    if not config.get('train_dataloader'):
        raise InputError(f'{config.filename}: there is no train_dataloader')
    outputs = _list_prediction_outputs(config, 'val')
    inputs = chain(*(iter_config_inputs(config, split, outputs) for split in ('train', 'val')))
    validate_output_paths(outputs, inputs, config.get('overwrite', False))
    runner = build_runner(config)
    with convert_config_errors(config):
        runner.train()
    return runner


def evaluate(
    config: Config,
    checkpoint: str | Path,
    *,
    amp: bool = False,
    intervals: bool = False,
    report: str | Path | None = None,
    image_root: str | Path | None = None,
) -> dict[str, Any]:
    """Test a checkpoint, write `metrics.json` to the work directory, and return the metrics.

    Args:
        config: Defines the model and the test set.
        checkpoint: A checkpoint, a published file or the name of a model in the zoo.
        amp: Whether to use mixed precision.
        intervals: Whether the main process adds bootstrap confidence intervals, as `intervals`.
        report: Where to write the HTML report.
        image_root: The directory of the report's images, if it differs from the dataset's.
    """
    if not config.get('test_dataloader'):
        raise InputError(f'{config.filename}: there is no test_dataloader')
    config = config.copy()
    config.merge_from_dict({'load_from': str(checkpoint), 'resume': False})
    work_dir = _get_work_dir(config)
    inputs, overwrite = iter_config_inputs(config, 'test'), config.get('overwrite', False)
    validate_output_paths(_iter_test_outputs(config, report), inputs, overwrite)
    archive_metrics(work_dir)
    # Without a training loop, the runner takes every tower from the checkpoint: no download.
    config.update(train_dataloader=None, train_cfg=None, optim_wrapper=None, param_scheduler=None)
    if amp:
        enable_test_amp(config)
    runner = build_runner(config)
    with convert_config_errors(config):
        dataset = runner.test_dataloader.dataset
        if isinstance(dataset, GroundingDataset):
            _check_group_keys(config, dataset)
        metric = _find_grounding_metric(runner)
        if metric:
            metric.keep_pairs = intervals or bool(report)
        elif report:
            raise InputError(
                f'{config.filename}: a report needs a GroundingMetric in test_evaluator'
            )
        metrics = runner.test()
    if runner.rank == 0:
        if metric and intervals and not metric.prefix:
            metrics = add_intervals(metrics, EvaluationResults(metric.pairs, metric.by))
        summary = dict(summarize_dataset(dataset))
        if isinstance(dataset, GroundingDataset):
            image_root = image_root or dataset.image_root
            if dataset.num_excluded_plurals:
                summary['plurals_left_out'] = dataset.num_excluded_plurals
        write_metrics(work_dir, metrics, Path(runner.cfg.load_from), summary)
        if metric and report:
            runs = {Path(checkpoint).stem: metric.pairs}
            write_report(report, runs, by=metric.by, image_root=image_root)
    return metrics


def enable_test_amp(config: Config) -> None:
    """Enable autocast in the test loop of `config`, with the best dtype for the device."""
    config.merge_from_dict({'test_cfg.fp16': True})  # despite its name, it uses autocast's dtype
    torch.set_autocast_dtype(get_device(), get_amp_dtype(get_device()))


def _get_work_dir(config: Config) -> str:
    return config.get('work_dir') or str(Path('work_dirs', Path(config.filename).stem))


def _get_metric_cfgs(config: Config, split: str) -> list[dict[str, Any]]:
    evaluator_cfg = config.get(f'{split}_evaluator') or []
    return [evaluator_cfg] if isinstance(evaluator_cfg, dict) else evaluator_cfg


def _find_grounding_metric(runner: Runner) -> GroundingMetric | None:
    metrics = runner.test_evaluator.metrics
    return next((metric for metric in metrics if isinstance(metric, GroundingMetric)), None)


def _resolve_load_from(config: Config) -> str:
    try:
        return str(locate_model(config.load_from))
    except InputError:
        if config.get('resume') != 'auto':
            raise
        return config.load_from  # unused if the work directory has a checkpoint


def _replace_mmengine_defaults(config: Config) -> None:
    """Replace the runner, loop and checkpoint hook that MMDetection's base configs specify."""
    config.setdefault('runner_type', 'GroundingRunner')
    loop_cfg = config.get('train_cfg') or {}
    if loop_cfg.get('type') == 'EpochBasedTrainLoop' or loop_cfg.pop('by_epoch', False):
        loop_cfg['type'] = 'GroundingTrainLoop'
    elif loop_cfg and loop_cfg.get('type') in (None, 'IterBasedTrainLoop'):
        raise InputError(f"{config.filename}: train_cfg needs type='GroundingTrainLoop' and epochs")
    config.default_hooks = config.get('default_hooks') or {}
    hook_cfg = config.default_hooks.setdefault('checkpoint', {'type': 'CheckpointHook'})
    if hook_cfg and hook_cfg.get('type') == 'CheckpointHook':
        config.default_hooks['checkpoint'] = {**hook_cfg, 'type': 'SafeCheckpointHook'}


def _check_group_keys(config: Config, dataset: GroundingDataset) -> None:
    """Reject a misspelled `by` key before the test runs."""
    for metric_cfg in _get_metric_cfgs(config, 'test'):
        for key in parse_group_keys(metric_cfg.get('by')):
            check_group_key(key, (get_group_value(record, key) for record in dataset.table))


def _list_prediction_outputs(config: Config, split: str) -> list[OutputFile]:
    paths = (metric_cfg.get('out_file') for metric_cfg in _get_metric_cfgs(config, split))
    return [make_predictions_output(path) for path in paths if path]


def _iter_test_outputs(config: Config, report: str | Path | None) -> Iterator[OutputFile]:
    yield make_metrics_output(_get_work_dir(config))
    if report:
        yield OutputFile(Path(report), has_embedded_checksum)
    yield from _list_prediction_outputs(config, 'test')
    for hook_cfg in config.get('custom_hooks') or ():
        is_visualization_hook = hook_cfg.get('type') == 'PredictionVisualizationHook'
        # Listing the file names requires building the dataset, so skip it if none can conflict.
        if is_visualization_hook and any(Path(hook_cfg['out_dir']).glob('*.jpg')):
            with DefaultScope.overwrite_default_scope('mmdet'), convert_config_errors(config):
                dataset = cast(GroundingDataset, build_split_dataloader(config, 'test').dataset)
            for line_number, record in enumerate(dataset.table, 1):
                yield get_visualization_output(hook_cfg['out_dir'], line_number, record)

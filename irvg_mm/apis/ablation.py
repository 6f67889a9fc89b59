"""The ablation study: trains variants of the tiny model and tabulates their test metrics."""

import hashlib
import json
import os
import statistics
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from tqdm import tqdm

from irvg_mm.apis.config import CONFIG_ROOT, load_config
from irvg_mm.apis.train import train
from irvg_mm.compat import disable_config_formatting
from irvg_mm.engine.checkpoint_manager import read_last_checkpoint_path
from irvg_mm.engine.dataset_summary import summarize_dataset
from irvg_mm.errors import TrainingInterruptedError, TrainingStoppedError
from irvg_mm.evaluation.metrics_file import make_metrics_output, write_metrics
from irvg_mm.records.tables import format_table
from irvg_mm.utils.fileio import validate_output_paths

_SCENES_PER_STEP = 8
_WARMUP_STEPS = 100
_HASH_LENGTH = 8
# grec_precision is omitted: with at most one box per expression, it equals r_mix.
_METRIC_NAMES = ['acc', 'r_fad', 'r_mix', 't_acc', 'auroc']
_NO_MASKING = {
    'train_dataloader.dataset.pipeline': [
        {'type': 'TextAwareFlip'},
        {'type': 'PackGroundingInputs'},
    ]
}
_PEAK_QUERIES = {'model.decoder.queries': {'type': 'PeakQueries'}}
_NONE_CLASS = _PEAK_QUERIES | {'model.decoder.presence': 'none'}
_IRVG_PLUS = _NONE_CLASS | {'train_dataloader.dataset.only_swaps': False}
# Config overrides relative to the paper's design, which trains on swapped false alarms.
VARIANTS: dict[str, dict[str, Any]] = {
    'Without IMVF': {'model.neck': None},
    'Without MRCS': _NO_MASKING | {'model.center_head': None},
    'MRCS without masking': _NO_MASKING,
    'Without the mixture embedding': {'model.decoder.mixture_weight': 0.0},
    "The paper's design": {},
    '+ peak queries': _PEAK_QUERIES,
    '+ "none"': _NONE_CLASS,
    '+ edited false alarms (IR-VG+)': _IRVG_PLUS,
    'IR-VG+, one expression per image': _IRVG_PLUS
    | {'train_dataloader.dataset.texts_per_photo': 1, 'train_dataloader.batch_size': 64},
}


def run_ablation(
    work_dir: Path, *, steps: int, seed_count: int, job_count: int, overwrite: bool = False
) -> str:
    """Train and test each variant, and return a Markdown table of the metrics.

    Args:
        work_dir: Holds the runs. A run whose metrics already exist is skipped.
        steps: Training steps per run.
        seed_count: Runs per variant.
        job_count: The number of concurrent processes.
        overwrite: Whether to replace files that the ablation did not write.
    """
    results_directory = get_results_directory(work_dir, steps)
    outputs = {
        (name, seed): make_metrics_output(results_directory / f'variant_{number}_seed_{seed}')
        for seed in range(seed_count)
        for number, name in enumerate(VARIANTS, 1)
    }
    validate_output_paths(outputs.values(), (), overwrite)
    with ProcessPoolExecutor(job_count, mp_context=get_context('spawn')) as pool:
        futures = [
            pool.submit(_run_variant, name, seed, steps, output.path.parent, overwrite)
            for (name, seed), output in outputs.items()
            if not (output.path.exists() and output.is_replaceable(output.path))
        ]
        try:
            for future in tqdm(futures, unit='run'):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
    rows = []
    for name in VARIANTS:
        runs = [json.loads(outputs[name, seed].path.read_text()) for seed in range(seed_count)]
        cells = [_format_mean_and_range([run[key] for run in runs]) for key in _METRIC_NAMES]
        rows.append([name, *cells])
    return format_table(['Variant', *_METRIC_NAMES], rows)


def get_results_directory(work_dir: Path, steps: int) -> Path:
    """Return a subdirectory of `work_dir` named by `steps` and a hash of all variants' configs."""
    configs = repr([VARIANTS, load_variant_config({}, steps).to_dict()])
    return work_dir / f'{steps}_steps_{hashlib.sha256(configs.encode()).hexdigest()[:_HASH_LENGTH]}'


def load_variant_config(overrides: Mapping[str, Any], steps: int) -> Config:
    """Load the tiny config with `overrides`, for one epoch of `steps` batches of 64 expressions."""
    common_overrides = {
        'train_dataloader.dataset': {'num_scenes': steps * _SCENES_PER_STEP, 'only_swaps': True},
        'train_cfg.max_epochs': 1,
        'param_scheduler': [
            {'type': 'LinearLR', 'start_factor': 0.05, 'by_epoch': False, 'end': _WARMUP_STEPS},
            {'type': 'CosineAnnealingLR', 'by_epoch': False, 'begin': steps * 2 // 3},
        ],
        'val_evaluator.calibrate': True,
        'default_hooks.checkpoint.save_best': None,
        'log_level': 'WARNING',
        'env_cfg.mp_cfg.mp_start_method': 'spawn',
    }
    config = load_config(CONFIG_ROOT / 'irvg/irvg_tiny_shapes.py', common_overrides)
    config.merge_from_dict(dict(overrides))
    return config


def _run_variant(name: str, seed: int, steps: int, work_dir: Path, overwrite: bool) -> None:
    torch.set_num_threads(1)
    config = load_variant_config(VARIANTS[name], steps)
    disable_config_formatting(config)
    config.merge_from_dict(
        {'work_dir': str(work_dir), 'randomness.seed': seed, 'overwrite': overwrite}
    )
    try:
        runner = train(config)
    except (TrainingStoppedError, KeyboardInterrupt):
        # An exception would leave this worker alive, and it would start the next queued run.
        os._exit(TrainingInterruptedError.exit_status)
    metrics, summary = runner.test(), summarize_dataset(runner.test_dataloader.dataset)
    write_metrics(work_dir, metrics, read_last_checkpoint_path(work_dir), summary)


def _format_mean_and_range(values: list[float]) -> str:
    return f'{statistics.mean(values):.1f} ({min(values):.0f} to {max(values):.0f})'

"""Trains the tiny model, tests it on unseen scenes and writes a report."""

import io
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from PIL import Image

from irvg_mm.apis.train import train
from irvg_mm.datasets import GroundingDataset
from irvg_mm.engine.checkpoint_manager import read_last_checkpoint_path
from irvg_mm.engine.dataset_summary import summarize_dataset
from irvg_mm.engine.runner.dataloader import build_split_dataloader
from irvg_mm.evaluation.metrics_file import make_metrics_output, write_metrics
from irvg_mm.records import Record, compute_metrics, write_records
from irvg_mm.structures import ExpressionResult
from irvg_mm.utils.fileio import (
    OutputFile,
    atomic_write,
    has_embedded_checksum,
    make_checksummed_output,
    make_deterministic_output,
    validate_output_paths,
    write_checksum_file,
)
from irvg_mm.visualization.report import write_report


def run_demo(config: Config, work_dir: Path, overwrite: bool = False) -> dict[str, Any]:
    """Train and test `config`, and return the test metrics.

    `work_dir` receives the checkpoints, `model.pth`, the test scenes, `metrics.json` and
    `report.html`. With `overwrite`, these may replace files that the demo did not write.
    """
    config = config.copy()
    config.merge_from_dict(
        {'work_dir': str(work_dir), 'log_level': 'WARNING', 'overwrite': overwrite}
    )
    config.custom_hooks = [*config.get('custom_hooks', []), {'type': 'ProgressBarHook'}]
    with DefaultScope.overwrite_default_scope('mmdet'):
        dataset = cast(GroundingDataset, build_split_dataloader(config, 'test').dataset)
    model_path, report_path = work_dir / 'model.pth', work_dir / 'report.html'
    records_path = work_dir / 'scenes/test.jsonl'
    image_encoders = {
        records_path.parent / record.image: partial(_encode_png, dataset, record)
        for record in dataset.table.iter_first_record_per_image()
    }
    outputs = [make_checksummed_output(path, 'demo') for path in (model_path, records_path)]
    outputs += [make_metrics_output(work_dir), OutputFile(report_path, has_embedded_checksum)]
    outputs += [make_deterministic_output(path, encode) for path, encode in image_encoders.items()]
    validate_output_paths(outputs, (), overwrite)
    runner = train(config)

    for path, encode in image_encoders.items():
        with atomic_write(path, 'wb') as file:
            file.write(encode())
    # The last checkpoint, so that no model selection uses the test set.
    with atomic_write(model_path, 'wb') as file:
        file.write(read_last_checkpoint_path(work_dir).read_bytes())
    write_records(records_path, dataset.table)
    for path in (model_path, records_path):
        write_checksum_file(path, 'demo')
    results = _predict_test_set(runner)
    pairs = [(result.record, result.prediction) for result in results]
    metrics = compute_metrics(pairs)
    write_metrics(work_dir, metrics, model_path, summarize_dataset(dataset))

    notes = [
        f'{Path(config.filename).name}, trained from random weights for {runner.iter} steps.',
        f'{len(results)} generated expressions on {len(dataset)} held-out scenes.',
    ]
    write_report(
        report_path,
        {model_path.name: pairs},
        by='family',
        title='IR-VG+ on generated scenes',
        notes=notes,
        load_image=dataset.load_image,
        heatmaps=[result.heatmap for result in results],
    )
    return metrics


@torch.inference_mode()
def _predict_test_set(runner: Runner) -> list[ExpressionResult]:
    model = runner.model.eval()
    results: list[ExpressionResult] = []
    for data_batch in runner.test_dataloader:
        batch = model.data_preprocessor(data_batch)
        samples = model.predict(batch['inputs'], batch['data_samples'], with_heatmaps=True)
        results += (sample.result for sample in samples)
    return sorted(results, key=lambda result: result.index)


def _encode_png(dataset: GroundingDataset, record: Record) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(dataset.load_image(record)[..., ::-1]).save(buffer, format='PNG')
    return buffer.getvalue()

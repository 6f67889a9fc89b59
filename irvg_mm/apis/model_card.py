"""Evaluation of a published file, and its Markdown model card and metafile entry."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import jinja2
import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope
from tqdm import tqdm

from irvg_mm.apis.config import PROJECT_ROOT, convert_config_errors
from irvg_mm.apis.inferencer import GroundingInferencer
from irvg_mm.datasets import GroundingDataset
from irvg_mm.datasets.grounding import RecordFilter
from irvg_mm.engine.runner.dataloader import ModelInputSpec, build_dataloader
from irvg_mm.errors import InputError
from irvg_mm.models import IRVG
from irvg_mm.models.utils.weights import is_hub_name
from irvg_mm.records import Prediction, Record, compute_metrics, is_plural, read_records
from irvg_mm.records.intervals import NUM_RESAMPLES, bootstrap_intervals
from irvg_mm.records.metrics import METRICS, Metrics, shorten_file_names
from irvg_mm.records.tables import format_metric, format_table, group_metrics_by_file

PredictionPairs = list[tuple[Record, Prediction]]

_METRIC_DECIMALS = 2


class DatasetEvaluation:
    """The metrics and confidence intervals of one test set.

    Args:
        name: The name of the test set.
        pairs: Each evaluated record with its prediction.
        excluded_plural_count: The number of plural records that a single-box model skipped.
    """

    def __init__(self, name: str, pairs: PredictionPairs, excluded_plural_count: int = 0) -> None:
        self.name = name
        self.pairs = pairs
        self.excluded_plural_count = excluded_plural_count
        self.absent_count = sum(not record.boxes for record, _ in pairs)
        self.image_count = len({record.image for record, _ in pairs})
        self.metrics = compute_metrics(pairs)
        self.intervals = bootstrap_intervals(pairs)


@dataclass(frozen=True, kw_only=True)
class Publication:
    """A published file, and everything that its model card reports."""

    name: str
    path: Path
    sha256: str
    size_bytes: int
    meta: dict[str, Any]  # as stored in the file
    predicts_presence: bool
    fp16: bool
    evaluations: Sequence[DatasetEvaluation]
    validation: dict[str, Any] | None  # the `files` and `metrics` stored in the source checkpoint
    notes: str


def evaluate_model_file(
    path: Path,
    *,
    tests: Sequence[str | Path] = (),
    image_root: str | Path | None = None,
    config: Config | None = None,
    device: str | None = None,
) -> list[DatasetEvaluation]:
    """Evaluate the model at `path` on each records file in `tests` and in `config`'s test set."""
    if config is not None and not config.get('test_dataloader'):
        raise InputError(f'{config.filename}: there is no test_dataloader')
    records_by_file = {str(file): list(read_records(file)) for file in tests}
    if empty_files := [file for file, records in records_by_file.items() if not records]:
        raise InputError(f'{empty_files[0]}: there are no records to score')
    inferencer = GroundingInferencer(path, device=device)
    plural_counts: dict[str, int] = {}
    if not cast(IRVG, inferencer.model).several_targets:
        for file, records in records_by_file.items():
            plural_filter = RecordFilter(is_plural, f'of {file} that ask for several targets')
            records_by_file[file] = list(plural_filter.apply(records))
            plural_counts[file] = len(records) - len(records_by_file[file])
            if not records_by_file[file]:
                raise InputError(f'{file}: every record is plural, but the model returns one box')
    pairs_by_file = {
        file: predict_records(inferencer, records, image_root)
        for file, records in records_by_file.items()
    }
    if config is not None:
        config_pairs, config_plural_counts = _predict_test_set(inferencer, config)
        pairs_by_file |= config_pairs
        plural_counts |= config_plural_counts
    names = shorten_file_names(list(pairs_by_file))
    if any(Path(name).is_absolute() for name in names):  # a card must not leak local paths
        names = [f'{Path(file).stem} ({number})' for number, file in enumerate(pairs_by_file, 1)]
    return [
        DatasetEvaluation(name, pairs, plural_counts.get(file, 0))
        for name, (file, pairs) in zip(names, pairs_by_file.items(), strict=True)
    ]


def predict_records(
    inferencer: GroundingInferencer, records: list[Record], image_root: str | Path | None = None
) -> PredictionPairs:
    """Return each of `records` with its prediction, raising an `InputError` if one fails."""
    pairs = []
    lines = inferencer.stream(records, image_root=image_root)
    for record, line in zip(tqdm(records, unit='record', disable=None), lines, strict=True):
        if 'error' in line:
            raise InputError(line['error'])
        pairs.append((record, Prediction.from_json(line, record.source, record.line)))
    return pairs


@torch.inference_mode()
def _predict_test_set(
    inferencer: GroundingInferencer, config: Config
) -> tuple[dict[str, PredictionPairs], Counter[str]]:
    """Return the predictions and the number of excluded plurals of each file."""
    model = cast(IRVG, inferencer.model)
    # Evaluate with the published file's pipeline, as inference does, not with the config's.
    dataset_cfg = {**config.test_dataloader.dataset, 'pipeline': inferencer.pipeline.transforms}
    loader_cfg = {**config.test_dataloader, 'dataset': dataset_cfg, 'drop_last': False}
    loader_cfg['sampler'] = {'type': 'DefaultSampler', 'shuffle': False, 'round_up': False}
    with DefaultScope.overwrite_default_scope('mmdet'), convert_config_errors(config):
        dataloader: Any = build_dataloader(loader_cfg, ModelInputSpec.from_model(model))

    def get_file_name(record: Record) -> str:
        return record.source if 'ann_file' in dataset_cfg else str(dataset_cfg['type'])

    pairs_by_file = defaultdict(list)
    for batch in tqdm(dataloader, unit='batch', disable=None):
        for result in (sample.result for sample in model.test_step(batch)):
            pairs_by_file[get_file_name(result.record)].append((result.record, result.prediction))
    test_set = dataloader.dataset
    has_exclusions = isinstance(test_set, GroundingDataset) and test_set.num_excluded_plurals
    all_records = test_set.load_records() if has_exclusions else ()
    return pairs_by_file, Counter(map(get_file_name, filter(is_plural, all_records)))


def render_model_card(publication: Publication) -> str:
    """Return the Markdown model card of `publication`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), trim_blocks=True
    )
    environment.filters['code'], environment.tests['hub_name'] = _format_code, is_hub_name
    file_name = publication.path.name
    return environment.get_template('model_card.md.jinja').render(
        publication=publication,
        meta=publication.meta,
        options=publication.meta['spec']['model'],
        model_argument=shlex.quote(f'./{file_name}' if file_name.startswith('-') else file_name),
        num_resamples=NUM_RESAMPLES,
        metrics_table=_format_metrics_table(publication),
        metric_descriptions=METRICS,
    )


def _format_metrics_table(publication: Publication) -> str | None:
    if publication.evaluations:
        rows = [_format_metrics_row(evaluation) for evaluation in publication.evaluations]
        return format_table(['Test set', 'Records', 'Absent', 'Images', *METRICS], rows)
    if publication.validation:
        files = ', '.join(map(_format_code, publication.validation['files'])) or 'From the config'
        values = [format_metric(publication.validation['metrics'].get(name)) for name in METRICS]
        return format_table(['Validation set', *METRICS], [[files, *values]])
    return None


def _format_metrics_row(evaluation: DatasetEvaluation) -> list[str]:
    counts = len(evaluation.pairs), evaluation.absent_count, evaluation.image_count
    row = [_format_code(evaluation.name), *(f'{count:,}' for count in counts)]
    for name in METRICS:
        interval = evaluation.intervals[name]
        interval_text = f' ({interval[0]:.1f} to {interval[1]:.1f})' if interval else ''
        row.append(format_metric(evaluation.metrics[name]) + interval_text)
    return row


def _format_code(text: str) -> str:
    """Return a code span, without the characters that would end it, its line or its table cell."""
    return '`' + re.sub(r'[`|\s]', ' ', text).strip() + '`'


def build_metafile_entry(publication: Publication) -> dict[str, Any]:
    """Return the entry for `publication` in the `Models` list of metafile.yml."""
    path = publication.path.parent.resolve() / publication.path.name
    is_in_project = path.is_relative_to(PROJECT_ROOT)
    results = [_build_test_result(evaluation) for evaluation in publication.evaluations]
    if not results and publication.validation:
        name = f'{", ".join(publication.validation["files"])} (validation during training)'.strip()
        metrics = group_metrics_by_file(publication.validation['metrics'])['all']
        metrics.pop('threshold', None)  # added by calibration, but not a metric
        results = [_build_result(name, metrics)]
    entry = {
        'Name': publication.name,
        'In Collection': 'IR-VG',
        'Weights': path.relative_to(PROJECT_ROOT).as_posix() if is_in_project else path.name,
        'SHA256': publication.sha256,
    }
    return entry | ({'Results': results} if results else {})


def _build_test_result(evaluation: DatasetEvaluation) -> dict[str, Any]:
    intervals = {
        name: [round(bound, _METRIC_DECIMALS) for bound in interval]
        for name, interval in evaluation.intervals.items()
        if interval
    }
    counts = {'Records': len(evaluation.pairs), 'Photos': evaluation.image_count}
    return _build_result(evaluation.name, evaluation.metrics) | counts | {'Intervals': intervals}


def _build_result(dataset: str, metrics: Metrics) -> dict[str, Any]:
    rounded = {
        name: round(value, _METRIC_DECIMALS) for name, value in metrics.items() if value is not None
    }
    return {'Task': 'Visual Grounding', 'Dataset': dataset, 'Metrics': rounded}

"""Computes the report's tables, and renders the Jinja template report.html."""

import base64
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from irvg_mm.errors import InputError
from irvg_mm.records import METRICS, Record
from irvg_mm.records.comparing import Comparison, compare
from irvg_mm.records.intervals import ClusterBootstrap, Interval
from irvg_mm.records.metrics import EvaluationResults, GroupKeys, parse_group_keys
from irvg_mm.utils.fileio import CHECKSUM_PLACEHOLDER, atomic_write, embed_checksum
from irvg_mm.visualization.report.analysis import (
    CHANGES,
    Outcome,
    Pairs,
    Run,
    classify_prediction,
    compute_threshold_curve,
    count_false_alarm_kinds,
    estimate_threshold,
    select_breakdown_rows,
    select_cases,
)
from irvg_mm.visualization.report.cases import (
    AttributeFormatter,
    ImageLoader,
    attach_images,
    serialize_cases,
)
from irvg_mm.visualization.text import truncate_text

_KIND_DESCRIPTIONS = {
    'noun': 'The expression names an object that is absent.',
    'attribute': 'The object is present, with another color, size, material or pose.',
    'spatial': 'The object is present, in another position or spatial relation.',
    'fine-grained': 'One detail is false, such as an accessory, a pattern or a number.',
    'count': 'Too few objects match, as with "both dogs" when there is one.',
    'swap': 'The expression was written for another image.',
    'empty': 'The image contains no object.',
    'made-up': 'The expression names nothing real.',
}


class _Estimate(NamedTuple):
    value: float | None
    interval: Interval | None


class _Estimator:
    """Computes one run's metrics with their confidence intervals, for any subset of records."""

    def __init__(self, pairs: Pairs, keys: list[str]) -> None:
        self.results = EvaluationResults(pairs, keys)
        self._bootstrap = ClusterBootstrap(self.results)

    def estimate_metrics(self, rows: Sequence[int]) -> dict[str, _Estimate]:
        values, intervals = (
            self.results.compute_subset_metrics(rows),
            self._bootstrap.compute_intervals(rows),
        )
        return {name: _Estimate(values[name], intervals[name]) for name in METRICS}


def check_report_path(path: str | Path) -> None:
    """Raise InputError unless the file name of `path` has an HTML suffix."""
    if Path(path).suffix.lower() not in ('.html', '.htm'):
        raise InputError(f'{path}: the report must be a file name that ends in .html')


def write_report(
    path: str | Path,
    runs: Mapping[str, Pairs],
    *,
    by: GroupKeys | None = (),
    threshold: float | None = None,
    image_root: str | Path | None = None,
    title: str = 'Grounding report',
    notes: Sequence[str] = (),
    load_image: ImageLoader | None = None,
    heatmaps: Sequence[np.ndarray | None] = (),
) -> None:
    """Write the report atomically. Its tables count all records; its cases are a bounded sample.

    Args:
        path: The HTML file to write.
        runs: Each model's (record, prediction) pairs by name, for the same records in the same
            order. Later runs are compared with the first.
        by: Record keys, each of which gets a table of metrics by value.
        threshold: The presence threshold of the predictions. If None, it is estimated per run.
        image_root: The base directory of image paths; by default that of the records file.
        title: The page's heading.
        notes: Paragraphs below the heading.
        load_image: Returns a record's (H, W, 3) BGR image, instead of reading its file.
        heatmaps: For each record, (rows, columns) centerpoint probabilities that cover the image.
    """
    keys = parse_group_keys(by)
    records = _get_common_records(path, runs)
    estimators = [_Estimator(pairs, keys) for pairs in runs.values()]
    diagnosed_runs = [
        Run(name, pairs, threshold, [classify_prediction(*pair) for pair in pairs])
        for name, pairs in runs.items()
    ]
    thresholds = [
        estimate_threshold(pairs) if threshold is None else threshold for pairs in runs.values()
    ]
    comparison = compare(runs, keys) if len(runs) > 1 else None
    format_value = AttributeFormatter(records, image_root)
    groups = estimators[0].results.groups
    rows = [indices for key in keys for indices in select_breakdown_rows(groups[key]).values()]
    selected_indices, group_sizes = select_cases(records, diagnosed_runs, rows)
    cases = serialize_cases(diagnosed_runs, selected_indices, keys, format_value)
    target_counts = Counter(bool(record.boxes) for record in records)
    html = _render_template(
        title=title,
        notes=notes,
        runs=diagnosed_runs,
        image_count=len({(record.source, record.image) for record in records}),
        estimates=[estimator.estimate_metrics(range(len(records))) for estimator in estimators],
        comparison=comparison,
        format_value=format_value,
        outcome_totals={outcome: target_counts[outcome.has_target] for outcome in Outcome},
        kind_totals=count_false_alarm_kinds(records),
        accepted_counts=[_count_accepted_false_alarms(pairs) for pairs in runs.values()],
        breakdowns=[_build_breakdown(key, estimators, comparison) for key in keys],
        data={
            'run_names': [truncate_text(name) for name in runs],
            'outcomes': [(outcome.name, outcome.label) for outcome in Outcome],
            'thresholds': thresholds,
            'curves': list(map(compute_threshold_curve, runs.values(), thresholds)),
            'record_count': len(records),
            'group_sizes': group_sizes,
            'images': attach_images(cases, records, image_root, load_image, heatmaps),
            'cases': list(cases.values()),
        },
    )
    with atomic_write(path, 'wb') as file:
        # A file name that is not UTF-8 contains lone surrogates.
        file.write(embed_checksum(html.encode(errors='replace')))


def _get_common_records(path: str | Path, runs: Mapping[str, Pairs]) -> list[Record]:
    if not runs:
        raise InputError(f'{path}: there are no predictions to report')
    labels = [[(record.text, record.boxes) for record, _ in pairs] for pairs in runs.values()]
    if any(run_labels != labels[0] for run_labels in labels[1:]):
        raise InputError(f'{path}: all runs must have the same records, in the same order')
    return [record for record, _ in next(iter(runs.values()))]


def _count_accepted_false_alarms(pairs: Pairs) -> Counter[str | None]:
    return Counter(
        record.kind for record, prediction in pairs if prediction.present and not record.boxes
    )


def _build_breakdown(
    key: str, estimators: Sequence[_Estimator], comparison: Comparison | None
) -> dict[str, object]:
    """Return the table for `key`: rows of (value, record count, run estimates, comparison)."""
    indices_by_value = estimators[0].results.groups[key]
    rows = [
        (
            value,
            len(indices),
            [estimator.estimate_metrics(indices) for estimator in estimators],
            comparison and comparison.by[key][value],
        )
        for value, indices in select_breakdown_rows(indices_by_value).items()
    ]
    return {'key': key, 'value_count': len(indices_by_value), 'rows': rows}


def _render_template(**context: object) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        extensions=['jinja2.ext.do'],
    )
    environment.policies['json.dumps_kwargs'] = {'separators': (',', ':'), 'default': float}
    environment.filters.update(
        truncate_text=truncate_text,
        thousands='{:,}'.format,
        percent=lambda value: 'n/a' if value is None else f'{value:.1f}',
    )
    template, stylesheet, script = (
        files(__package__).joinpath(f'report.{suffix}').read_text(encoding='utf-8')
        for suffix in ('html', 'css', 'js')
    )
    return environment.from_string(template).render(
        stylesheet=stylesheet,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        checksum_placeholder=CHECKSUM_PLACEHOLDER,
        metric_descriptions=METRICS,
        kind_descriptions=_KIND_DESCRIPTIONS,
        changes=CHANGES,
        **context,
    )

"""Read, write and score annotation records and predictions.

Importing this package loads only the standard library. Submodules that need more, such as `photos`,
`intervals` and `tables`, must be imported explicitly.
"""

from irvg_mm.records.io import (
    photo_path,
    read_predictions,
    read_records,
    scan_records,
    write_jsonl,
    write_records,
)
from irvg_mm.records.metrics import METRICS, compute_metrics, compute_metrics_by_file
from irvg_mm.records.pairing import score_files
from irvg_mm.records.schema import Prediction, Record, is_plural, make_error_line
from irvg_mm.utils.boxes import Box

__all__ = [
    'METRICS',
    'Box',
    'Prediction',
    'Record',
    'compute_metrics',
    'compute_metrics_by_file',
    'is_plural',
    'make_error_line',
    'photo_path',
    'read_predictions',
    'read_records',
    'scan_records',
    'score_files',
    'write_jsonl',
    'write_records',
]

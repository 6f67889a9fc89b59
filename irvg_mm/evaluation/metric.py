"""The grounding metrics as an MMEngine `BaseMetric`."""

import logging
from collections.abc import Sequence
from itertools import chain
from typing import Any, override

from mmdet.registry import METRICS
from mmengine.dist import all_gather_object, is_main_process
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from irvg_mm.errors import IrvgError
from irvg_mm.records import compute_metrics_by_file
from irvg_mm.records.io import make_predictions_output, write_predictions
from irvg_mm.records.metrics import GroupKeys, Pair, choose_threshold, parse_group_keys
from irvg_mm.structures import ExpressionResult
from irvg_mm.utils.fileio import validate_output_paths


@METRICS.register_module()
class GroundingMetric(BaseMetric):
    """Scores each expression exactly once, against the original boxes of its record.

    Args:
        out_file: Where to write the predictions as JSON Lines, in record order.
        overwrite: Whether `out_file` may replace a file that does not contain predictions.
        by: One or more record keys. Metrics are also reported for each of their values.
        calibrate: For validation only. Select the presence threshold on these records, score with
            it, and report it as `threshold`, which `CalibrationHook` applies to the model.
        prefix: A prefix for the metric names.

    Attributes:
        keep_pairs: Whether to keep the last evaluation's (record, prediction) tuples in `pairs`.
    """

    default_prefix = ''

    def __init__(
        self,
        *,
        out_file: str | None = None,
        overwrite: bool = False,
        by: GroupKeys | None = None,
        calibrate: bool = False,
        prefix: str | None = None,
    ) -> None:
        super().__init__(prefix=prefix)
        self.out_file = out_file
        self.overwrite = overwrite
        self.by = parse_group_keys(by)
        self.calibrate = calibrate
        self.keep_pairs = False
        self.pairs: list[Pair] = []

    @override
    def process(self, data_batch: object, data_samples: Sequence[dict[str, Any]]) -> None:
        if self.out_file and not self.results:
            # `irvg` validates the path earlier, but MMDetection's tools do not.
            inputs = self.dataset_meta.get('ann_files', ())
            validate_output_paths([make_predictions_output(self.out_file)], inputs, self.overwrite)
        self.results.extend(sample['result'] for sample in data_samples)

    @override
    def compute_metrics(self, results: list[ExpressionResult]) -> dict[str, Any]:
        pairs = [(result.record, result.prediction) for result in results]
        if self.keep_pairs:
            self.pairs = pairs
        if not self.calibrate:
            return compute_metrics_by_file(pairs, self.by)
        if (threshold := choose_threshold(pairs)) is None:
            message = (
                'not calibrated: calibration needs present and absent targets, and unequal scores'
            )
            print_log(message, logger='current', level=logging.WARNING)
            return compute_metrics_by_file(pairs, self.by)
        pairs = [(record, prediction.with_threshold(threshold)) for record, prediction in pairs]
        return compute_metrics_by_file(pairs, self.by) | {'threshold': threshold}

    @override
    def evaluate(self, size: int) -> dict[str, Any]:
        # MMEngine's `collect_results` needs a shared directory, and assumes one result per item.
        gathered = chain.from_iterable(all_gather_object(self.results))
        # Distributed samplers repeat items so that all ranks get the same number.
        results_by_index = {result.index: result for result in gathered}
        self.results.clear()
        expected_count = self.dataset_meta['num_expressions']
        if len(results_by_index) != expected_count:
            raise IrvgError(
                f'only {len(results_by_index)} of {expected_count} expressions have a prediction; '
                'the data loader must not set drop_last'
            )
        results = [results_by_index[index] for index in range(expected_count)]
        if self.out_file and is_main_process():
            write_predictions(self.out_file, (result.prediction.to_json() for result in results))
        prefix = f'{self.prefix}/' if self.prefix else ''
        return {prefix + name: value for name, value in self.compute_metrics(results).items()}

"""Sets the model's presence threshold to the one that validation selected."""

from typing import Any, override

from mmengine.hooks import Hook
from mmengine.runner import Runner

from irvg_mm.engine.distributed import get_unwrapped_model


class CalibrationHook(Hook):
    """Sets `model.presence_threshold` after each validation, so later checkpoints store it.

    `GroundingRunner` registers this hook in every run.
    """

    priority = 80  # after ParamSchedulerHook, before SafeCheckpointHook

    @override
    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any]) -> None:
        if not has_started_training(runner):
            return
        model = get_unwrapped_model(runner)
        threshold = get_calibrated_threshold(runner, metrics)
        if threshold != model.presence_threshold:
            model.presence_threshold = threshold
            runner.call_hook('after_model_calibration')


def has_started_training(runner: Runner) -> bool:
    """Return False if `runner` runs a standalone validation."""
    return runner.message_hub.get_info('max_epochs') is not None


def get_calibrated_threshold(runner: Runner, metrics: dict[str, Any]) -> float:
    """Return the threshold in `metrics`, or the model's if there is none or the config sets one."""
    if runner.cfg.get('model', {}).get('presence_threshold') is None:
        for key, value in metrics.items():
            if key.split('/')[-1] == 'threshold':
                return float(value)
    return get_unwrapped_model(runner).presence_threshold

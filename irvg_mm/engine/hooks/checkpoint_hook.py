"""A checkpoint hook that never loses the last valid checkpoint."""

import io
import signal
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.runner import Runner, autocast

from irvg_mm.checkpoint.io import read_model_file, resolve_state_dict
from irvg_mm.checkpoint.migration import migrate_checkpoint
from irvg_mm.checkpoint.spec import create_spec, restore_presence_threshold
from irvg_mm.compat import is_resuming_training
from irvg_mm.engine.calibration_hook import get_calibrated_threshold, has_started_training
from irvg_mm.engine.checkpoint_manager import (
    BestCheckpoint,
    CheckpointManager,
    format_best_filename,
)
from irvg_mm.engine.dataset_summary import summarize_run_datasets
from irvg_mm.engine.distributed import all_reduce_max, get_unwrapped_model, run_on_main_rank
from irvg_mm.engine.resume import get_rng_state
from irvg_mm.engine.runner.loops import GroundingTrainLoop
from irvg_mm.engine.signals import SignalMonitor, make_stop_error
from irvg_mm.errors import InputError, IrvgError
from irvg_mm.models.utils.weights import load_state_dict_strict, read_weights
from irvg_mm.records.tables import format_metric


class _SaveTriggers(NamedTuple):
    signal_number: int  # 0 if no signal was received
    is_overdue: int  # 1 if `every_minutes` have passed since the last save


@HOOKS.register_module()
class SafeCheckpointHook(Hook):
    """Saves checkpoints atomically, and deletes older ones only afterwards.

    MMEngine's `CheckpointHook` deletes first and writes in place. A save that is due during
    gradient accumulation waits for the optimizer step. If any rank receives SIGTERM or SIGINT, all
    ranks save after the next optimizer step and raise `TrainingStoppedError`.

    Args:
        interval: The period between saves. The last epoch is always saved.
        by_epoch: Whether `interval` counts epochs rather than steps.
        max_keep_ckpts: How many checkpoints to keep besides the best; -1 keeps all.
        save_best: Validation metrics for which the best weights are kept. 'auto' means r_mix.
        rule: Whether a 'greater' or a 'less' value of the metric is better.
        every_minutes: The maximum time between saves. A checkpoint saved for this reason or on a
            signal is interim: it is deleted once a newer checkpoint exists.
    """

    priority = 'VERY_LOW'

    def __init__(
        self,
        *,
        interval: int = 1,
        by_epoch: bool = True,
        max_keep_ckpts: int = -1,
        save_best: str | Sequence[str] | None = None,
        rule: str = 'greater',
        every_minutes: float = 30,
    ) -> None:
        if rule not in ('greater', 'less'):
            raise InputError(f"checkpoint rule must be 'greater' or 'less', got {rule!r}")
        self.interval = interval
        self.by_epoch = by_epoch
        self.max_keep_ckpts = max_keep_ckpts
        metric_names = [save_best] if isinstance(save_best, str) else save_best or []
        self.save_best = ['r_mix' if name == 'auto' else name for name in metric_names]
        self.rule = rule
        self.every_minutes = every_minutes
        self._signal_monitor = SignalMonitor()
        self._is_step_save_due = False
        self._is_calibrating_run = False
        self._has_unsaved_changes = False

    @override
    def before_train(self, runner: Runner) -> None:
        loop = runner.train_loop
        if not isinstance(loop, GroundingTrainLoop):
            raise InputError("SafeCheckpointHook needs train_cfg=dict(type='GroundingTrainLoop')")

        def create_manager() -> None:
            self._manager = CheckpointManager(
                Path(runner.work_dir),
                run_id=loop.run_id,
                num_updates=loop.num_updates,
                timestamp=runner.timestamp,
                max_keep_ckpts=self.max_keep_ckpts,
                protected_paths=getattr(runner, 'protected_paths', ()),
                config_snapshot=getattr(runner, 'config_snapshot', None),
            )

        _write_on_main_rank(runner, create_manager)
        self._dataset_summaries = summarize_run_datasets(runner)
        if 'validation' in self._dataset_summaries:
            self._reevaluate_best_checkpoints(runner)
        self._last_save_time = time.monotonic()
        self._signal_monitor.install_handlers()

    @override
    def after_train(self, runner: Runner) -> None:
        # `GroundingRunner` also calls this after an exception.
        self._signal_monitor.restore_handlers()
        if hasattr(self, '_manager'):
            self._manager.close()

    @override
    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: object = None
    ) -> None:
        if not self.by_epoch and self.every_n_train_iters(runner, self.interval):
            self._is_step_save_due = True
        if not runner.optim_wrapper.should_update():
            return
        signal_number, is_overdue = self._sync_save_triggers()
        step = runner.iter + 1
        if self._is_step_save_due or signal_number or is_overdue:
            is_interim = not self._is_step_save_due
            self._save(runner, f'iter_{step}.pth', runner.epoch, step, is_interim=is_interim)
        if signal_number:
            raise make_stop_error(signal_number, step)

    @override
    def after_train_epoch(self, runner: Runner) -> None:
        is_last_epoch = self.is_last_train_epoch(runner)
        if not (is_last_epoch or (self.by_epoch and self.every_n_epochs(runner, self.interval))):
            return
        if is_last_epoch and self._is_calibrating_run and not any(self._sync_save_triggers()):
            # The final validation will modify the model, so save once, after it.
            self._has_unsaved_changes = True
            return
        self._save(runner, f'epoch_{runner.epoch + 1}.pth', runner.epoch + 1, runner.iter)
        # Stop before validation, which may exceed the job scheduler's grace period.
        if signal_number := self._sync_save_triggers().signal_number:
            raise make_stop_error(signal_number, runner.iter)

    def after_model_calibration(self, runner: Runner) -> None:
        """Record that validation changed the model's thresholds, which must then be saved."""
        self._is_calibrating_run = self._has_unsaved_changes = True

    @override
    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any]) -> None:
        if not has_started_training(runner):
            return
        is_finished = runner.epoch >= runner.max_epochs or runner.train_loop.stop_training
        # `epoch` exceeds `max_epochs` after a resume with a shorter schedule.
        if is_finished and self._has_unsaved_changes and runner.epoch <= runner.max_epochs:
            self._save(runner, f'epoch_{runner.epoch}.pth', runner.epoch, runner.iter)
        self._check_metrics(metrics)
        for metric in self.save_best:
            _write_on_main_rank(runner, partial(self._save_if_best, runner, metric, metrics))
        # No later step will handle a pending signal. SIGTERM can be dropped, since a finished job
        # needs no requeue, but SIGINT must also abort the caller.
        if is_finished and self._sync_save_triggers().signal_number == signal.SIGINT:
            raise make_stop_error(signal.SIGINT, runner.iter)

    @override
    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        model = get_unwrapped_model(runner)
        _check_finite_weights(model.state_dict())
        if 'model' in runner.cfg:
            checkpoint['meta']['spec'] = create_spec(model, runner.cfg)
        checkpoint['meta']['finetuned_from'] = list(getattr(runner, 'finetuned_from', ()))
        # Scalar histories are pickled objects, and the log files already contain them.
        message_hub = checkpoint['message_hub']
        resumed_keys = dict.fromkeys(message_hub['runtime_info'], True)
        message_hub.update(log_scalars={}, resumed_keys=resumed_keys)
        checkpoint.update(_convert_to_safe_types(checkpoint))

    @override
    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        migrate_checkpoint(checkpoint, get_unwrapped_model(runner))  # for MMEngine's `Runner`
        meta = checkpoint['meta']
        if is_resuming_training(runner):
            loop = runner.train_loop
            loop.num_updates = meta.get('num_updates', loop.num_updates)
            loop.run_id = meta.get('run_id', loop.run_id)
        meta.pop('config', None)  # MMEngine's `Runner.resume` would execute it

    def _sync_save_triggers(self) -> _SaveTriggers:
        """Combine the triggers of all ranks, so that they save together."""
        elapsed_minutes = (time.monotonic() - self._last_save_time) / 60
        is_overdue = elapsed_minutes >= self.every_minutes
        return _SaveTriggers(*all_reduce_max(self._signal_monitor.signal_number, is_overdue))

    def _save(
        self, runner: Runner, filename: str, epoch: int, step: int, is_interim: bool = False
    ) -> None:
        self._is_step_save_due = self._has_unsaved_changes = False
        meta = {'epoch': epoch, 'iter': step, 'batch_layout': runner.train_loop.batch_layout}
        meta |= {'is_interim': is_interim, 'rng_states': all_gather_object(get_rng_state())}
        path = Path(runner.work_dir, filename)
        write = partial(self._write_checkpoint, runner, meta, is_resumable=True)
        _write_on_main_rank(runner, lambda: self._manager.save(path, write, is_interim=is_interim))
        runner.logger.info(f'saved {path}')
        self._last_save_time = time.monotonic()

    def _save_if_best(self, runner: Runner, metric: str, metrics: dict[str, Any]) -> None:
        score, best = metrics[metric], self._manager.best_checkpoints.get(metric)
        sign = 1 if self.rule == 'greater' else -1
        if best and best.score is not None and sign * score <= sign * best.score:
            return
        meta = {'epoch': runner.epoch, 'iter': runner.iter} | self._make_best_meta(metric, metrics)
        path = Path(runner.work_dir, format_best_filename(metric, runner.epoch))
        best = BestCheckpoint(score, path, self._dataset_summaries['validation']['digest'])
        write = partial(self._write_checkpoint, runner, meta, is_resumable=False)
        self._manager.save_best(metric, best, write)
        runner.logger.info(f'saved {path}')

    def _write_checkpoint(
        self, runner: Runner, meta: dict[str, Any], path: Path, *, is_resumable: bool
    ) -> None:
        loop = runner.train_loop
        progress = dict(
            batches_done=loop.batches_done, num_updates=loop.num_updates, run_id=loop.run_id
        )
        runner.save_checkpoint(
            str(path.parent),
            path.name,
            save_optimizer=is_resumable,
            save_param_scheduler=is_resumable and runner.param_schedulers is not None,
            meta=meta | progress | {'dataset_summaries': self._dataset_summaries},
        )

    def _check_metrics(self, metrics: dict[str, Any]) -> None:
        for metric in self.save_best:
            if metrics.get(metric) is None:
                metric_names = ', '.join(
                    name for name, value in metrics.items() if value is not None
                )
                raise InputError(
                    f'save_best is {metric!r}, but validation reports only {metric_names}'
                )

    def _make_best_meta(self, metric: str, metrics: dict[str, Any]) -> dict[str, Any]:
        validation = {'files': self._dataset_summaries['validation']['files'], 'metrics': metrics}
        return _convert_to_safe_types(
            {'best': {metric: metrics.get(metric)}, 'validation': validation}
        )

    def _reevaluate_best_checkpoints(self, runner: Runner) -> None:
        """Update the best checkpoints whose scores were computed on other validation data.

        Each file stores the digest of that data, so an interrupted update is repeated on resume.
        """
        digest = self._dataset_summaries['validation']['digest']
        for metric, best in run_on_main_rank(lambda: self._manager.best_checkpoints).items():
            if best.data_digest == digest:
                continue
            metrics, threshold = _evaluate_checkpoint(runner, best.path)
            self._check_metrics(metrics)
            rewrite = partial(self._rewrite_best, runner, metric, metrics, threshold)
            _write_on_main_rank(runner, rewrite)
            reason = 'has changed' if best.data_digest else 'is not recorded in it'
            runner.logger.warning(
                f'reevaluated {best.path.name} because the validation data {reason}: {metric} '
                f'was {format_metric(best.score)}, now {format_metric(metrics.get(metric))}'
            )

    def _rewrite_best(
        self, runner: Runner, metric: str, metrics: dict[str, Any], threshold: float
    ) -> None:
        path = self._manager.best_checkpoints[metric].path
        summary = self._dataset_summaries['validation']
        checkpoint = read_weights(path)
        migrate_checkpoint(checkpoint, get_unwrapped_model(runner))
        meta = checkpoint['meta']
        meta |= self._make_best_meta(metric, metrics)
        meta['dataset_summaries'] = meta.get('dataset_summaries', {}) | {'validation': summary}
        if 'spec' in meta:
            meta['spec']['model']['presence_threshold'] = threshold
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)  # given a path, it would hide the errno of a failed write
        best = BestCheckpoint(metrics.get(metric), path, summary['digest'])
        self._manager.save_best(metric, best, lambda file: file.write_bytes(buffer.getbuffer()))


def _write_on_main_rank(runner: Runner, write: Callable[[], None]) -> None:
    try:
        run_on_main_rank(write)
    except OSError as error:
        raise IrvgError(f'{runner.work_dir}: cannot write: {error.strerror}') from error


def _check_finite_weights(state_dict: Mapping[str, torch.Tensor]) -> None:
    # Stacked, so that the device is synchronized only once.
    finite_flags = torch.stack([tensor.isfinite().all() for tensor in state_dict.values()])
    for name, is_finite in zip(state_dict, finite_flags.tolist(), strict=True):
        if not is_finite:
            raise IrvgError(
                f'{name} contains NaN or infinity; training stopped, and existing checkpoints are '
                'unchanged'
            )


def _convert_to_safe_types(value: Any) -> Any:
    """Return a copy of `value` that `torch.load(weights_only=True)` accepts."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if value is None or isinstance(value, torch.Tensor | Counter | str | bytes | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: _convert_to_safe_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_convert_to_safe_types, value))
    return repr(value)


@torch.no_grad()
def _evaluate_checkpoint(runner: Runner, path: Path) -> tuple[dict[str, Any], float]:
    """Return the validation metrics and threshold of `path`, leaving the model unchanged.

    All ranks must call it. It skips the hooks, which would load EMA weights and step schedulers.
    """
    model, loop = get_unwrapped_model(runner), runner.val_loop
    checkpoint = read_model_file(path)
    original_weights = {
        name: tensor.to('cpu', copy=True) for name, tensor in model.state_dict().items()
    }
    original_threshold, was_training = model.presence_threshold, model.training
    try:
        load_state_dict_strict(model, resolve_state_dict(model, checkpoint, path), path)
        restore_presence_threshold(model, runner.cfg, checkpoint['meta'].get('spec'))
        model.eval()
        for batch in loop.dataloader:
            with autocast(enabled=loop.fp16):
                data_samples = model.val_step(batch)
            loop.evaluator.process(data_samples=data_samples, data_batch=batch)
        metrics = loop.evaluator.evaluate(len(loop.dataloader.dataset))
        return metrics, get_calibrated_threshold(runner, metrics)
    finally:
        model.load_state_dict(original_weights)
        model.presence_threshold = original_threshold
        model.train(was_training)

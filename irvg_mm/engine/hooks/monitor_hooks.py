"""Hooks that monitor a run: early stopping, a progress bar and test visualizations."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import override

from mmdet.registry import HOOKS
from mmdet.structures import DetDataSample
from mmengine.hooks import EarlyStoppingHook, Hook
from mmengine.runner import Runner
from torch import Tensor, nn
from tqdm import tqdm

from irvg_mm.engine.calibration_hook import has_started_training
from irvg_mm.engine.dataset_summary import summarize_run_datasets
from irvg_mm.engine.distributed import get_unwrapped_model
from irvg_mm.visualization.drawing import save_visualization, visualize_record

# The message hub entry with the best loss and its step. Checkpoints store it under this key.
_BEST_LOSS_KEY = 'early_stopping'
# The entry with the lowest loss, the digest of its validation data, and its weights.
_BEST_WEIGHTS_KEY = 'best_weights'
_MIN_RELATIVE_IMPROVEMENT = 0.005


@HOOKS.register_module()
class LossEarlyStoppingHook(EarlyStoppingHook):
    """Stops training when the validation loss has not improved for `patience` steps.

    Unlike the base class, it uses a relative margin and its state survives a resume. It never stops
    in the first half of the schedule, where the high learning rate makes the loss noisy.

    When training ends, early or not, it restores the weights with the lowest loss. They include the
    buffers, and hence the thresholds that `ClassValLoop` calibrated for them.
    """

    priority = 85  # before SafeCheckpointHook, which saves the final model

    def __init__(self, *, patience: int = 150) -> None:
        super().__init__(monitor='loss', patience=patience)

    @override
    def before_run(self, runner: Runner) -> None:
        """Skip the base class's check of the training loop, which a test run does not have."""

    @override
    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        if not has_started_training(runner):
            return
        loss = metrics[self.monitor]
        best_loss, best_step = runner.message_hub.get_info(_BEST_LOSS_KEY, (math.inf, 0))
        if loss < best_loss * (1 - _MIN_RELATIVE_IMPROVEMENT):
            runner.message_hub.update_info(_BEST_LOSS_KEY, (loss, runner.iter))
        elif runner.iter - best_step >= self.patience and runner.epoch > runner.max_epochs / 2:
            runner.logger.info(f'early stopping: the loss has not improved since step {best_step}')
            runner.train_loop.stop_training = True
        _update_best_weights(runner, loss)
        if runner.train_loop.stop_training or runner.epoch >= runner.max_epochs:
            best_weights = runner.message_hub.get_info(_BEST_WEIGHTS_KEY)['weights']
            get_unwrapped_model(runner).load_state_dict(best_weights, strict=False)


def _update_best_weights(runner: Runner, loss: float) -> None:
    digest = summarize_run_datasets(runner)['validation']['digest']
    best = runner.message_hub.get_info(_BEST_WEIGHTS_KEY)
    # After a resume with other validation data, the losses are not comparable.
    if best is None or best['digest'] != digest or loss < best['loss']:
        weights = {
            name: tensor.detach().to('cpu', copy=True)
            for name, tensor in get_unwrapped_model(runner).state_dict(keep_vars=True).items()
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter)  # not the frozen towers
        }
        best = {'loss': loss, 'digest': digest, 'weights': weights}
        runner.message_hub.update_info(_BEST_WEIGHTS_KEY, best)


@HOOKS.register_module()
class ProgressBarHook(Hook):
    """Shows the step count, the remaining time and the loss on standard error.

    The epoch that fills the feature cache is much slower than the others, so it has its own bar.
    """

    priority = 'LOW'  # after FeatureCacheHook
    _bar: tqdm | None = None

    @override
    def before_train_epoch(self, runner: Runner) -> None:
        if self._bar is not None and self._bar.n < self._bar.total:  # `n` counts steps
            return
        is_caching = self._bar is None and get_unwrapped_model(runner).image_cache is not None
        epoch_end_step = (runner.epoch + 1) * len(runner.train_dataloader)
        self.after_train(runner)  # closes the previous bar
        self._bar = tqdm(
            desc='caching image features' if is_caching else 'training',
            total=epoch_end_step if is_caching else runner.max_iters,
            initial=runner.iter,
            unit='step',
            mininterval=1,
            smoothing=0.05,
            disable=runner.rank > 0,
        )

    @override
    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object, outputs: dict[str, Tensor]
    ) -> None:
        assert self._bar is not None
        self._bar.set_postfix_str(f'loss {outputs["loss"].item():.2f}', refresh=False)
        self._bar.update()

    @override
    def after_train(self, runner: Runner) -> None:
        if self._bar is not None:
            self._bar.close()


@HOOKS.register_module()
class PredictionVisualizationHook(Hook):
    """Saves a JPEG file per test record to `out_dir`, with its ground truth and its prediction."""

    def __init__(self, *, out_dir: str) -> None:
        self.output_directory = Path(out_dir)

    @override
    def after_test_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: object = None,
        outputs: Sequence[DetDataSample] = (),
    ) -> None:
        overwrite = runner.cfg.get('overwrite', False)
        for result in (sample.result for sample in outputs):
            image = runner.test_dataloader.dataset.load_image(result.record)
            visualization = visualize_record(image, result.record, result.prediction)
            line_number = result.index + 1
            save_visualization(
                self.output_directory,
                line_number,
                result.record,
                visualization,
                overwrite=overwrite,
            )

"""The resumable training loop, and the validation loop for fine-tuning."""

import math
import os
from itertools import chain
from typing import Any, override

import numpy as np
import torch
from mmdet.registry import LOOPS
from mmengine.dist import all_gather_object, all_reduce, broadcast
from mmengine.runner import EpochBasedTrainLoop, Runner, ValLoop
from torch import Tensor
from torch.utils.data import DataLoader

from irvg_mm.compat import get_accumulation_steps
from irvg_mm.datasets import EpochSampler
from irvg_mm.engine.distributed import get_unwrapped_model
from irvg_mm.engine.optimizers import NonBlockingOptimWrapper
from irvg_mm.errors import InputError, IrvgError
from irvg_mm.models.task_modules.instance_selection import match_detections, search_thresholds
from irvg_mm.models.utils.device import disable_cudnn_attention

# In fp16 the loss scaler skips steps that overflow, so a few consecutive ones are harmless.
_MAX_FP16_OVERFLOWS = 20
_RUN_ID_BYTES = 8


@LOOPS.register_module()
class GroundingTrainLoop(EpochBasedTrainLoop):
    """An epoch-based loop that can stop and resume after any optimizer step.

    Gradient accumulation restarts in each epoch, so no gradient is pending at the end of one.

    Attributes:
        batches_done: Completed batches in this epoch, including the one whose hooks are running.
        num_updates: All batches trained on. Unlike `iter`, it never decreases when an epoch
            restarts, so it orders checkpoints.
        run_id: A random identifier that is kept across resumes and stored in checkpoints.
    """

    def __init__(self, runner: Runner, dataloader: DataLoader | dict, **kwargs: Any) -> None:
        super().__init__(runner, dataloader, **kwargs)
        if not isinstance(self.dataloader.sampler, EpochSampler):
            raise InputError(
                "train_dataloader needs sampler=dict(type='EpochSampler') and no batch_sampler; "
                'otherwise every epoch would repeat the same false alarms and augmentations'
            )
        if not len(self.dataloader):
            raise InputError('train_dataloader is empty: there are too few records for one batch')
        self.batches_done = self.num_updates = self._overflow_count = 0
        self.run_id = os.urandom(_RUN_ID_BYTES).hex()
        # Give each rank its own dropout masks and noise. The weights of rank 0 are broadcast after
        # this, and a resume restores the RNG state of each rank.
        if runner.rank:
            (seed,) = np.random.SeedSequence([runner.seed, runner.rank]).generate_state(1)
            torch.manual_seed(int(seed))

    @property
    def batch_layout(self) -> dict[str, int]:
        """The settings that must be unchanged to resume in the middle of an epoch."""
        return {
            'world_size': self.runner.world_size,
            'batch_size': self.dataloader.batch_size,
            'accumulation': get_accumulation_steps(self.runner.optim_wrapper),
            'samples': len(self.dataloader.dataset),
        }

    def set_position(self, epoch: int, batches_done: int) -> None:
        """Continue in the zero-based `epoch`, after its first `batches_done` batches."""
        self._epoch = epoch
        self._iter = epoch * len(self.dataloader) + batches_done
        self.batches_done = batches_done

    @override
    def run(self) -> torch.nn.Module:
        self.runner.call_hook('before_train')
        if self._epoch >= self.max_epochs:
            self.runner.logger.warning(f'all {self.max_epochs} epochs are already complete')
        if self._epoch and not self.batches_done:
            # An epoch is saved before its validation, so the job may have ended in between.
            self._validate_if_due()
        while self._epoch < self.max_epochs and not self.stop_training:
            self.run_epoch()
            self._validate_if_due()
        self.runner.call_hook('after_train')
        return self.runner.model

    @override
    def run_epoch(self) -> None:
        runner, sampler = self.runner, self.dataloader.sampler
        runner.call_hook('before_train_epoch')
        runner.model.train()
        runner.optim_wrapper.initialize_count_status(
            runner.model, self.batches_done, len(self.dataloader)
        )
        sampler.set_epoch(self._epoch)
        sampler.start_index = self.batches_done * self.dataloader.batch_size
        for batch_index, data_batch in enumerate(self.dataloader, start=self.batches_done):
            self.run_iter(batch_index, data_batch)
        self.batches_done = 0
        runner.call_hook('after_train_epoch')
        self._epoch += 1

    @override
    def run_iter(self, idx: int, data_batch: dict) -> None:
        runner = self.runner
        runner.call_hook('before_train_iter', batch_idx=idx, data_batch=data_batch)
        outputs, global_loss = self._run_train_step(data_batch)
        self._check_finite_loss(global_loss)  # the same on all ranks, so they stop together
        self.batches_done += 1
        self.num_updates += 1
        runner.call_hook('after_train_iter', batch_idx=idx, data_batch=data_batch, outputs=outputs)
        self._iter += 1

    # Covers the backward pass too, where activation checkpointing recomputes attention.
    @disable_cudnn_attention()
    def _run_train_step(self, data_batch: dict) -> tuple[dict[str, Tensor], float]:
        """Return the model's scalar outputs on the CPU, and the loss summed over all ranks."""
        optim_wrapper = self.runner.optim_wrapper
        outputs = self.runner.model.train_step(data_batch, optim_wrapper=optim_wrapper)
        global_loss = outputs['loss'].detach().clone()
        all_reduce(global_loss)
        scalars = [global_loss, *outputs.values()]
        defers_norm = isinstance(optim_wrapper, NonBlockingOptimWrapper)
        if (grad_norm := optim_wrapper.pending_grad_norm if defers_norm else None) is not None:
            scalars.append(grad_norm)
            optim_wrapper.pending_grad_norm = None
        # This copy is the only device synchronization of the step.
        global_loss, *values = torch.stack([scalar.detach().float() for scalar in scalars]).cpu()
        if grad_norm is not None:
            self.runner.message_hub.update_scalar('train/grad_norm', values.pop())
        return dict(zip(outputs, values, strict=True)), global_loss.item()

    def _check_finite_loss(self, loss: float) -> None:
        self._overflow_count = 0 if math.isfinite(loss) else self._overflow_count + 1
        has_loss_scaler = hasattr(self.runner.optim_wrapper, 'loss_scaler')
        if self._overflow_count > (_MAX_FP16_OVERFLOWS if has_loss_scaler else 0):
            raise IrvgError(
                f'the loss is {loss} at step {self._iter + 1}, in epoch {self._epoch + 1}; '
                'training stopped, and existing checkpoints are unchanged'
            )

    def _validate_if_due(self) -> None:
        self._decide_current_val_interval()
        is_due = self._epoch % self.val_interval == 0 or self._epoch == self.max_epochs
        if self.runner.val_loop is not None and self._epoch >= self.val_begin and is_due:
            # Running statistics differ between ranks, and checkpoints store those of rank 0.
            for buffer in self.runner.model.buffers():
                broadcast(buffer)
            self.runner.val_loop.run()


@LOOPS.register_module()
class ClassValLoop(ValLoop):
    """Validates an `OwnClassesIRVG` on a `ClassDataset`, and calibrates its thresholds.

    The only metric is `loss`, which is less noisy than accuracy on a small validation set.
    """

    @override
    @torch.no_grad()
    def run(self) -> dict[str, float]:
        runner, model = self.runner, get_unwrapped_model(self.runner)
        runner.call_hook('before_val')
        runner.call_hook('before_val_epoch')
        model.eval()
        local_results = []
        for data_batch in self.dataloader:
            batch = model.data_preprocessor(data_batch)
            losses, detections, labels = model.loss_and_predict(
                batch['inputs'], batch['data_samples']
            )
            batch_loss = float(sum(losses.values()))
            local_results.append((batch_loss, match_detections(detections, labels)))
        results = chain.from_iterable(all_gather_object(local_results))
        batch_losses, calibration_batches = zip(*results, strict=True)
        model.thresholds.copy_(search_thresholds(calibration_batches))
        runner.call_hook('after_model_calibration')
        metrics = {'loss': sum(batch_losses) / len(batch_losses)}
        runner.call_hook('after_val_epoch', metrics=metrics)
        runner.call_hook('after_val')
        return metrics

"""Restores a run's data position, optimizer, schedulers and RNG state from a checkpoint."""

import random
import warnings
from typing import Any

import numpy as np
import torch
from mmengine.optim import ReduceOnPlateauParamScheduler
from mmengine.runner import Runner

from irvg_mm.compat import reset_plateau_scheduler
from irvg_mm.engine.dataset_summary import get_saved_digest, summarize_run_datasets
from irvg_mm.engine.distributed import get_unwrapped_model
from irvg_mm.errors import InputError


def restore_training_state(runner: Runner, checkpoint: dict[str, Any]) -> None:
    """Restore everything but the weights from `checkpoint` into `runner`.

    An incomplete epoch restarts if the training data or the batch layout has changed.
    """
    meta, loop = checkpoint['meta'], runner.train_loop
    changes = [
        f'{name} from {saved_value} to {loop.batch_layout[name]}'
        for name, saved_value in meta['batch_layout'].items()
        if saved_value != loop.batch_layout[name]
    ]
    changed_splits = _find_changed_splits(runner, meta)
    if 'training' in changed_splits and meta['batches_done']:
        changes.append('training data')
    if changes:
        restart_notice = f'; restarting epoch {meta["epoch"] + 1}' if meta['batches_done'] else ''
        runner.logger.warning(f'changed since the checkpoint: {", ".join(changes)}{restart_notice}')
    loop.set_position(meta['epoch'], 0 if changes else meta['batches_done'])
    runner.message_hub.load_state_dict(checkpoint['message_hub'])
    _restore_optimizer(runner, checkpoint)
    if 'validation' in changed_splits:
        for scheduler in runner.param_schedulers or []:
            if isinstance(scheduler, ReduceOnPlateauParamScheduler):
                reset_plateau_scheduler(scheduler)  # its best score refers to the previous data
    if runner.rank < len(meta['rng_states']):  # an additional rank keeps its seeded state
        _set_rng_state(meta['rng_states'][runner.rank])


def get_rng_state() -> dict[str, Any]:
    """Return the states of this process's RNGs, in types that `weights_only` loading accepts."""
    algorithm, state_vector, *remaining_fields = np.random.get_state()
    return {
        'python': random.getstate(),
        'numpy': (algorithm, np.asarray(state_vector).tolist(), *remaining_fields),
        'torch': torch.get_rng_state(),
        'cuda': torch.cuda.get_rng_state() if torch.cuda.is_available() else None,
    }


def _set_rng_state(state: dict[str, Any]) -> None:
    random.setstate(state['python'])
    np.random.set_state(state['numpy'])
    torch.set_rng_state(state['torch'])
    if state['cuda'] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state['cuda'])


def _find_changed_splits(runner: Runner, meta: dict[str, Any]) -> list[str]:
    """Return the splits whose digest differs from that in `meta`, and log a warning for each."""
    changed_splits = []
    for split, summary in summarize_run_datasets(runner).items():
        if get_saved_digest(meta, split) not in (None, summary['digest']):
            changed_splits.append(split)
            runner.logger.warning(
                f'the {split} data has changed since the checkpoint: the records, images or false '
                f'alarm settings of {", ".join(summary["files"])} differ'
            )
    return changed_splits


def _reorder_optimizer_state(runner: Runner, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the optimizer state, which is indexed by position, in the model's parameter order."""
    tensors = get_unwrapped_model(runner).state_dict(keep_vars=True)
    optimizer_state = checkpoint['optimizer']
    groups = runner.optim_wrapper.optimizer.param_groups
    saved_groups = optimizer_state['param_groups']
    sizes = [len(group['params']) for group in groups]
    saved_sizes = [len(group['params']) for group in saved_groups]
    if sizes != saved_sizes:
        raise InputError(
            f'cannot resume: the parameter groups have sizes {sizes}, but {saved_sizes} in the '
            'checkpoint; check which names optim_wrapper.paramwise_cfg matches'
        )
    if list(checkpoint['state_dict']) != list(tensors):
        index_by_name = {name: index for index, name in enumerate(checkpoint['state_dict'])}
        index_by_id = {id(tensor): index_by_name[name] for name, tensor in tensors.items()}
        for group, saved_group in zip(groups, saved_groups, strict=True):
            indices = [index_by_id[id(parameter)] for parameter in group['params']]
            state_keys = dict(zip(sorted(indices), saved_group['params'], strict=True))
            saved_group['params'] = [state_keys[index] for index in indices]
    return optimizer_state


def _restore_optimizer(runner: Runner, checkpoint: dict[str, Any]) -> None:
    """Load the optimizer state, but take hyperparameters and schedules from the current config."""
    optim_wrapper, schedulers = runner.optim_wrapper, runner.param_schedulers or []
    hyperparameters = [
        {key: value for key, value in group.items() if key != 'params'}
        for group in optim_wrapper.param_groups
    ]
    optim_wrapper.load_state_dict(_reorder_optimizer_state(runner, checkpoint))
    if any(getattr(scheduler, 'need_val_args', False) for scheduler in schedulers):
        # These schedulers depend on validation scores, so their steps cannot be replayed.
        for scheduler, state in zip(schedulers, checkpoint['param_schedulers'], strict=True):
            scheduler.load_state_dict(state)
        return
    for group, values in zip(optim_wrapper.param_groups, hyperparameters, strict=True):
        group.update(values)
    loop = runner.train_loop
    step_schedulers = [scheduler for scheduler in schedulers if not scheduler.by_epoch]
    epoch_schedulers = [scheduler for scheduler in schedulers if scheduler.by_epoch]
    with warnings.catch_warnings():
        # The replay steps the schedulers without stepping the optimizer.
        warnings.filterwarnings('ignore', message='Detected call of')
        for _ in range(loop.epoch):
            for scheduler in step_schedulers * len(loop.dataloader) + epoch_schedulers:
                scheduler.step()
        for scheduler in step_schedulers * loop.batches_done:
            scheduler.step()

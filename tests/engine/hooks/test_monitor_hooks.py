from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from mmengine.logging import MessageHub

from irvg_mm.engine import LossEarlyStoppingHook


@pytest.mark.parametrize(
    ('losses', 'expected_epoch', 'best_epoch'),
    [
        ([9, 8, 7, 6, 5, 4, 3, 2], None, 8),
        ([9, 8, 7, 6, 5, 4, 3, 5], None, 7),
        ([9, 8, 7, 6, 5, 4.99, 4.98, 4.97], 7, 7),  # improvements below 0.5% do not count
        ([9] * 8, 5, 1),  # never in the first half of the schedule
    ],
)
def test_early_stopping_stops_on_plateau_and_restores_best_weights(
    losses, expected_epoch, best_epoch, request, monkeypatch
):
    monkeypatch.setattr(
        'irvg_mm.engine.hooks.monitor_hooks.summarize_run_datasets',
        lambda _: {'validation': {'digest': 'a'}},
    )
    runner = SimpleNamespace(
        model=torch.nn.BatchNorm1d(1),
        max_epochs=len(losses),
        logger=Mock(),
        message_hub=MessageHub(request.node.name),
        train_loop=SimpleNamespace(stop_training=False),
    )
    runner.message_hub.update_info('max_epochs', len(losses))
    hook, stop_epoch = LossEarlyStoppingHook(patience=20), None
    for epoch, loss in enumerate(losses, 1):
        runner.epoch, runner.iter = epoch, 10 * epoch
        runner.model.weight.data.fill_(epoch)
        runner.model.running_mean.fill_(epoch)
        hook.after_val_epoch(runner, {'loss': loss})
        if runner.train_loop.stop_training:
            stop_epoch = epoch
            break
    assert stop_epoch == expected_epoch
    assert runner.model.weight.item() == runner.model.running_mean.item() == best_epoch

import signal

import pytest
from mmengine.hooks import Hook

from irvg_mm.apis.train import build_runner
from irvg_mm.engine import distributed, signals
from irvg_mm.errors import TrainingInterruptedError


@pytest.fixture(autouse=True)
def default_sigint_handler():
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_signal_monitor_debounces_forwarded_sigint(monkeypatch):
    monitor = signals.SignalMonitor()
    monitor.install_handlers()
    monkeypatch.setattr(signals, '_DEBOUNCE_SECONDS', 1000)
    for signal_number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
        signal.raise_signal(signal_number)
    assert monitor.signal_number == signal.SIGINT
    monkeypatch.setattr(signals, '_DEBOUNCE_SECONDS', -1)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    monitor.restore_handlers()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_sigint_in_last_validation_raises(make_tiny_config, tmp_path):
    class InterruptHook(Hook):
        def before_val(self, runner):
            signal.raise_signal(signal.SIGINT)

    runner = build_runner(make_tiny_config(tmp_path, **{'train_cfg.max_epochs': 1}))
    runner.register_hook(InterruptHook())
    with pytest.raises(TrainingInterruptedError, match='saved step 3'):
        runner.train()
    assert {path.stem for path in tmp_path.glob('*.pth')} == {'epoch_1', 'best_r_mix_epoch_1'}


def test_all_reduce_max_skips_single_rank_and_reuses_gloo_group(monkeypatch):
    created_backends, reductions = [], []
    torch_distributed = distributed.distributed
    monkeypatch.setattr(torch_distributed, 'get_backend', lambda _: 'nccl')
    monkeypatch.setattr(
        torch_distributed,
        'new_group',
        lambda backend: created_backends.append(backend) or 'cpu_group',
    )
    monkeypatch.setattr(
        torch_distributed,
        'all_reduce',
        lambda tensor, _, group: reductions.append((tensor.is_cpu, group)),
    )
    assert distributed.all_reduce_max(signal.SIGTERM, 0) == [signal.SIGTERM, 0] and not reductions
    monkeypatch.setattr(distributed, 'get_world_size', lambda: 2)
    for _ in range(2):
        distributed.all_reduce_max(signal.SIGTERM, 0)
    distributed._get_cpu_group.cache_clear()
    assert created_backends == ['gloo'] and reductions == [(True, 'cpu_group')] * 2

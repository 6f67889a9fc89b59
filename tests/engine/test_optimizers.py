import pytest
import torch
from mmengine.optim import AmpOptimWrapper, build_optim_wrapper

from irvg_mm.engine.optimizers import select_optim_wrapper


@pytest.mark.filterwarnings('ignore:.*GradScaler')
def test_fp16_wrapper_clips_gradients_and_keeps_norm_as_tensor(monkeypatch):
    # Without a GPU, MMEngine rejects the wrapper, and PyTorch disables its loss scaler.
    module = 'mmengine.optim.optimizer.amp_optimizer_wrapper'
    monkeypatch.setattr(f'{module}.is_cuda_available', lambda: True)
    monkeypatch.setattr(torch.cuda.amp.common, 'amp_definitely_not_available', lambda: True)
    wrapper_cfg = dict(
        type='AmpOptimWrapper',
        dtype='float16',
        optimizer=dict(type='SGD', lr=1.0),
        clip_grad=dict(max_norm=1.0),
    )
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    wrapper = build_optim_wrapper(model, select_optim_wrapper(wrapper_cfg))
    wrapper.update_params(model(torch.tensor([3.0])).sum())
    assert isinstance(wrapper, AmpOptimWrapper)
    assert wrapper.pending_grad_norm.equal(torch.tensor(3.0))
    assert model.weight.item() == pytest.approx(-1)

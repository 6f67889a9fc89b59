"""Optimizer wrappers for each precision, and parameter group merging."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

import torch
from mmdet.registry import OPTIM_WRAPPERS
from mmengine.device import get_device
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from torch import Tensor, nn
from torch.optim import Optimizer

from irvg_mm.models.utils.device import get_amp_dtype


class NonBlockingOptimWrapper(OptimWrapper):
    """Clips gradients without the device synchronization that logging their norm would cause.

    Attributes:
        pending_grad_norm: The last norm, on the device, until `GroundingTrainLoop` logs it.
    """

    pending_grad_norm: Tensor | None = None

    @override
    def _clip_grad(self) -> None:
        parameters = [
            parameter
            for group in self.optimizer.param_groups
            for parameter in group['params']
            if parameter.requires_grad and parameter.grad is not None
        ]
        if parameters:
            self.pending_grad_norm = self.clip_func(parameters, **self.clip_grad_kwargs)


class NonBlockingAmpOptimWrapper(NonBlockingOptimWrapper, AmpOptimWrapper):
    """A `NonBlockingOptimWrapper` with MMEngine's autocast and loss scaling, for fp16."""


@OPTIM_WRAPPERS.register_module()
class Bf16OptimWrapper(NonBlockingOptimWrapper):
    """Runs the forward pass in bf16, which has the range of fp32 and needs no loss scaling."""

    @override
    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        device_type = next(model.parameters()).device.type
        with super().optim_context(model), torch.autocast(device_type, dtype=torch.bfloat16):
            yield


def select_optim_wrapper(wrapper_cfg: dict[str, Any]) -> dict[str, Any]:
    """Return `wrapper_cfg` with MMEngine's wrapper type replaced by its subclass in this module.

    An `AmpOptimWrapper` without a dtype uses bf16 instead of fp16 if the device supports it.
    """
    wrapper_type = wrapper_cfg.get('type', 'OptimWrapper')
    if wrapper_type == 'OptimWrapper':
        return {**wrapper_cfg, 'type': NonBlockingOptimWrapper}
    if wrapper_type != 'AmpOptimWrapper':
        return wrapper_cfg
    allows_bf16 = wrapper_cfg.get('dtype') in (None, 'bfloat16')
    if not (allows_bf16 and get_amp_dtype(get_device()) == torch.bfloat16):
        return {**wrapper_cfg, 'type': NonBlockingAmpOptimWrapper}
    options = {key: wrapper_cfg[key] for key in wrapper_cfg if key not in ('loss_scale', 'dtype')}
    return options | {'type': Bf16OptimWrapper}


def merge_param_groups(optimizer: Optimizer) -> None:
    """Merge the parameter groups of `optimizer` that have equal hyperparameters.

    MMEngine creates one group per tensor, and a fused optimizer launches kernels per group.
    """
    merged_groups: dict[str, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        key = repr(sorted((name, value) for name, value in group.items() if name != 'params'))
        merged_groups.setdefault(key, {**group, 'params': []})['params'] += group['params']
    optimizer.param_groups = list(merged_groups.values())

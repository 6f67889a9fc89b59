"""The runner: the changes to MMEngine's `Runner` that hooks cannot make."""

import errno
import logging
import sys
from functools import cached_property, partial
from pathlib import Path
from typing import Any, override

import torch
from mmengine.device import get_device
from mmengine.logging import MMLogger
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapper
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.utils.data import DataLoader

from irvg_mm.checkpoint.io import read_model_file, resolve_checkpoint
from irvg_mm.checkpoint.migration import migrate_custom_keys
from irvg_mm.checkpoint.spec import (
    check_spec_compatibility,
    restore_presence_threshold,
    restore_scripts,
)
from irvg_mm.engine.calibration_hook import CalibrationHook
from irvg_mm.engine.checkpoint_manager import CheckpointManager, ConfigSnapshot
from irvg_mm.engine.dataset_summary import warn_on_data_leakage
from irvg_mm.engine.distributed import get_unwrapped_model, prepare_process_group, run_on_main_rank
from irvg_mm.engine.hooks.checkpoint_hook import SafeCheckpointHook
from irvg_mm.engine.optimizers import merge_param_groups, select_optim_wrapper
from irvg_mm.engine.resume import restore_training_state
from irvg_mm.engine.runner.dataloader import ModelInputSpec, build_dataloader
from irvg_mm.engine.runner.pretrained_weights import (
    TOWER_KEYS,
    drop_replaced_towers,
    merge_saved_tower_options,
    preload_towers,
    select_compatible_weights,
)
from irvg_mm.errors import InputError, IrvgError
from irvg_mm.models import OwnClassesIRVG
from irvg_mm.models.utils.device import disable_malloc_trim
from irvg_mm.models.utils.weights import describe_state_mismatch, load_state_dict_strict

# MMEngine's deprecation warnings about its own calls, and its log of each parameter's options.
_IGNORED_LOG_PREFIXES = ('"FileClient" will be', '"HardDiskBackend" is', 'paramwise_options --')

type Checkpoint = dict[str, Any]


# MMDetection's train.py looks up runners in MMEngine's registry, not in its own.
@RUNNERS.register_module()
class GroundingRunner(Runner):
    """A runner that logs to standard error, loads checkpoints strictly and resumes exactly.

    `resume='auto'` continues from the latest checkpoint in the work directory, or starts from
    `load_from` if there is none, so a requeued job can reuse its arguments.

    Attributes:
        loaded_keys: The state dict keys that were loaded from a checkpoint.
        finetuned_from: The file names of this model's ancestors, oldest first.
        protected_paths: The checkpoints that the config names, which the run must not delete.
        config_snapshot: The config copy that `SafeCheckpointHook` saves with its first checkpoint.
    """

    loaded_keys: frozenset[str] = frozenset()
    finetuned_from: tuple[str, ...] = ()
    protected_paths: tuple[str, ...] = ()
    config_snapshot: ConfigSnapshot | None = None
    _load_from: str | None
    _resume: bool | str
    _is_finetuning = False
    _is_compiled = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Reading and verifying a model file takes seconds, so it is cached until it is loaded.
        self._checkpoint_cache: dict[str, Checkpoint] = {}
        self._resolved_cache: dict[str, Checkpoint] = {}
        super().__init__(*args, **kwargs)

    @override
    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        if self.distributed:
            prepare_process_group(self.launcher, env_cfg.get('dist_cfg', {}))
        if env_cfg.get('keep_freed_memory', get_device() == 'cpu'):
            disable_malloc_trim()
        super().setup_env(env_cfg)

    @override
    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        for handler in logger.handlers:
            if type(handler) is logging.StreamHandler:
                handler.stream = sys.stderr
        logger.addFilter(lambda record: not str(record.msg).startswith(_IGNORED_LOG_PREFIXES))
        return logger

    @override
    def build_model(self, model: nn.Module | dict) -> nn.Module:
        latest_path = self._latest_checkpoint if self._is_auto_resume else None
        if isinstance(model, dict) and (path := latest_path or self._load_from):
            is_finetuning = not (latest_path or self._resume is True or self._train_loop is None)
            meta = self._read_checkpoint(str(path))['meta']
            model = merge_saved_tower_options(model, meta, is_finetuning=is_finetuning)
        return super().build_model(model)

    @override
    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.distributed and not torch.cuda.is_available() and not is_model_wrapper(model):
            find_unused = self.cfg.get('find_unused_parameters', False)
            defaults = {'broadcast_buffers': False, 'find_unused_parameters': find_unused}
            model_wrapper_cfg = {**(model_wrapper_cfg or defaults), 'device_ids': None}
        return super().wrap_model(model_wrapper_cfg, model)

    @override
    def build_dataloader(
        self, loader_cfg: DataLoader | dict, *args: Any, **kwargs: Any
    ) -> DataLoader:
        input_spec = ModelInputSpec.from_model(get_unwrapped_model(self))
        return build_dataloader(loader_cfg, input_spec, *args, **kwargs)

    @override
    def build_optim_wrapper(self, optim_wrapper: OptimWrapper | dict) -> OptimWrapper:
        if not isinstance(optim_wrapper, dict):
            return super().build_optim_wrapper(optim_wrapper)
        paramwise_cfg = optim_wrapper.get('paramwise_cfg') or {}
        if isinstance(custom_keys := paramwise_cfg.get('custom_keys'), dict):
            custom_keys = migrate_custom_keys(custom_keys, get_unwrapped_model(self))
            paramwise_cfg = {**paramwise_cfg, 'custom_keys': custom_keys}
            optim_wrapper = {**optim_wrapper, 'paramwise_cfg': paramwise_cfg}
        wrapper = super().build_optim_wrapper(select_optim_wrapper(optim_wrapper))
        merge_param_groups(wrapper.optimizer)
        return wrapper

    @override
    def register_hooks(self, *args: Any, **kwargs: Any) -> None:
        super().register_hooks(*args, **kwargs)
        self.register_hook(CalibrationHook())

    @override
    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        if fn_name == 'before_train':
            run_on_main_rank(partial(warn_on_data_leakage, self))
            self._check_required_weights()
        super().call_hook(fn_name, **kwargs)

    @override
    def dump_config(self) -> None:
        """Do nothing: MMEngine would dump it at every launch. See `config_snapshot`."""

    @override
    def train(self) -> nn.Module:
        self.protected_paths = (self._load_from,) if self._load_from else ()
        if self._is_auto_resume:
            self._resume = self._latest_checkpoint is not None
            if self._resume:
                self._load_from = str(self._latest_checkpoint)
            else:
                self.logger.info(f'no checkpoint in {self.work_dir}: starting a new run')
        self.config_snapshot = ConfigSnapshot(self.cfg, Path(self.work_dir))
        meta = self._read_resume_meta(self._load_from) if self._resume and self._load_from else {}
        # Versions that stored no dataset summaries wrote no checksum file for their snapshot.
        # It cannot be validated, so it is backed up instead.
        if not meta or 'dataset_summaries' in meta:
            run_on_main_rank(self.config_snapshot.validate_path)
        if meta:
            self._restore_seed(meta['seed'])
        self._is_finetuning = not self._resume
        try:
            return super().train()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or error.filename:
                raise
            raise IrvgError(f'{self.work_dir}: cannot write the log: {error.strerror}') from error
        finally:
            self._is_finetuning = False
            for hook in self.hooks:
                if isinstance(hook, SafeCheckpointHook):
                    hook.after_train(self)

    @override
    def test(self) -> dict[str, Any]:
        self._maybe_compile('test_step')
        return super().test()

    @override
    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> Checkpoint:
        """Load the weights in `filename`: strictly, unless they initialize a new training run."""
        checkpoint = self._resolve_checkpoint(filename)
        self._checkpoint_cache.clear()
        self._resolved_cache.clear()
        self.call_hook('after_load_checkpoint', checkpoint=checkpoint)
        model = get_unwrapped_model(self)
        weights, meta = checkpoint['state_dict'], checkpoint['meta']
        self.finetuned_from = tuple(meta.get('finetuned_from', ()))
        if self._is_finetuning:
            mismatch = describe_state_mismatch(model.state_dict(), weights)
            weights = self._select_compatible_weights(checkpoint, filename)
            if mismatch:
                loaded_fraction = f'{len(weights)} of {len(model.state_dict())}'
                self.logger.warning(f'{filename}: loaded {loaded_fraction} tensors; {mismatch}')
            model.load_state_dict(weights, strict=False)
            self.finetuned_from += (Path(filename).name,)
        else:
            load_state_dict_strict(model, weights, filename)
            check_spec_compatibility(model, self.cfg, meta.get('spec'), filename)
            restore_presence_threshold(model, self.cfg, meta.get('spec'))
        restore_scripts(model, meta.get('spec'))
        self.loaded_keys = frozenset(weights)
        if self._is_finetuning or self._resume:
            self._restore_pretrained_names(meta, filename)
        self._has_loaded = True
        self.logger.info(f'loaded {filename}')
        return checkpoint

    @override
    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        """Restore the weights and the complete training state from `filename`."""
        self._read_resume_meta(filename)
        restore_training_state(self, self.load_checkpoint(filename))
        self.logger.info(f'resumed from {filename}: epoch {self.epoch + 1}, step {self.iter}')

    @override
    def _maybe_compile(self, target: str) -> None:
        # MMEngine would compile the whole `train_step`, which fails in the optimizer.
        if (options := self.cfg.get('compile')) not in (None, False) and not self._is_compiled:
            get_unwrapped_model(self).compile_network(options)
            self._is_compiled = True
            self.logger.info('compiling: the first steps with each input shape are slow')

    @override
    def _init_model_weights(self) -> None:
        if path := self._load_from:
            if self._resume:  # loads every tensor, and must not depend on the pretrained files
                return
            weights = self._select_compatible_weights(self._resolve_checkpoint(path), path)
            preload_towers(get_unwrapped_model(self), weights)
        super()._init_model_weights()

    @property
    def _is_auto_resume(self) -> bool:
        return self._resume == 'auto' or bool(self._resume and self._load_from is None)

    @cached_property
    def _latest_checkpoint(self) -> Path | None:
        return run_on_main_rank(partial(CheckpointManager.find_latest, Path(self.work_dir)))

    def _read_checkpoint(self, path: str) -> Checkpoint:
        if path not in self._checkpoint_cache:
            self._checkpoint_cache[path] = read_model_file(path)
        return self._checkpoint_cache[path]

    def _resolve_checkpoint(self, path: str) -> Checkpoint:
        """Read the checkpoint at `path`, and add the weights of towers that it only references."""
        if path not in self._resolved_cache:
            checkpoint = self._read_checkpoint(path)
            if self._is_finetuning and 'model' in self.cfg:
                checkpoint = drop_replaced_towers(checkpoint, self.cfg.model)
            model = get_unwrapped_model(self)
            self._resolved_cache[path] = resolve_checkpoint(model, checkpoint, path)
        return self._resolved_cache[path]

    def _read_resume_meta(self, path: str) -> dict[str, Any]:
        checkpoint = self._read_checkpoint(path)
        if 'optimizer' not in checkpoint or 'batch_layout' not in checkpoint['meta']:
            raise InputError(
                f'{path}: the file contains weights but no training state, so it cannot be '
                'resumed; initialize from it with --cfg-options load_from=FILE'
            )
        return checkpoint['meta']

    def _select_compatible_weights(self, checkpoint: Checkpoint, path: str) -> dict[str, Tensor]:
        model, allow_partial = get_unwrapped_model(self), self.cfg.get('allow_partial_load', False)
        return select_compatible_weights(model, checkpoint['state_dict'], path, allow_partial)

    def _check_required_weights(self) -> None:
        """Check that the tensors which the model neither initializes nor trains were loaded."""
        model = get_unwrapped_model(self)
        for name in model.pretrained_tensor_names if isinstance(model, OwnClassesIRVG) else ():
            if name not in self.loaded_keys:
                raise InputError(
                    "load_from must name a model with the starter's architecture, such as "
                    f"'starter': {name} is neither loaded nor trained"
                )

    def _restore_seed(self, seed: int) -> None:
        # The sampler is built from the seed before MMEngine would restore it.
        if self._randomness_cfg['seed'] not in (None, seed):
            self.logger.warning(f"using the checkpoint's seed, {seed}, instead of the config's")
        self._randomness_cfg.update(seed=seed)
        self.set_randomness(**self._randomness_cfg)

    def _restore_pretrained_names(self, meta: dict[str, Any], path: str) -> None:
        """Set `pretrained` of each loaded tower to the checkpoint's value, for its provenance."""
        saved_cfg = (meta.get('spec') or {}).get('model', {})
        for key in TOWER_KEYS:
            if key not in saved_cfg or not any(f'.{key}.' in name for name in self.loaded_keys):
                continue
            tower_cfg = self.cfg.model[key]
            saved_source = saved_cfg[key].get('pretrained')
            config_source = tower_cfg.get('pretrained')
            if self._resume and Path(str(config_source)).name != Path(str(saved_source)).name:
                self.logger.warning(
                    f'{path}: the saved {key} started from {saved_source}, not {config_source}'
                )
            if 'pretrained' in tower_cfg:
                tower_cfg['pretrained'] = saved_source

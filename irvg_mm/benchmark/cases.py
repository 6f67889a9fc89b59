"""The benchmark cases, and the loops that their variants run through the public interfaces.

Each `run_*` loop repeats until it is stopped, and passes the number of work units of each step to
`on_step`. Its docstring names the unit.
"""

import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple, override

import cv2
import torch
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.registry import DefaultScope
from PIL import Image
from torch.nn import functional as F

from irvg_mm.apis.config import load_config
from irvg_mm.apis.inferencer import GroundingInferencer
from irvg_mm.apis.train import build_runner, enable_test_amp
from irvg_mm.benchmark.timer import (
    FLOPS_PER_MAC,
    MAX_ERROR_LENGTH,
    StepCallback,
    Variant,
    run_in_subprocesses,
)
from irvg_mm.benchmark.workload import (
    TEXTS_PER_IMAGE,
    ModelFiles,
    Workload,
    get_model_files,
    prepare_models,
    write_unverified_export,
)
from irvg_mm.deployment.runtimes import RUNTIMES, list_installed_runtimes
from irvg_mm.engine.runner.dataloader import build_split_dataloader
from irvg_mm.errors import IrvgError
from irvg_mm.models.utils.device import get_amp_dtype
from irvg_mm.records import Record

_BASELINE, _DEFAULT = 'plain baseline', 'default'
_SHUFFLED_IMAGE_COUNT = 8
# The baseline's fastest test batch size. On a CPU, it is 1.
_BASELINE_GPU_TEST_BATCH_SIZE = 32
_CONV_CHANNELS, _CONV_OUTPUT_SIZE, _CONV_KERNEL_SIZE, _CONV_GPU_BATCH_SIZE = 256, 40, 3, 64
# The token IDs of a dummy text: (prefix, an arbitrary word, suffix).
_BERT_TOKEN_IDS = [101], 3899, [1012, 102]  # [CLS], and "." [SEP]
_CLIP_TOKEN_IDS = [49406], 1929, [49407]  # BOS and EOS
_CLIP_MAX_WORDS = 14  # 16 tokens, including BOS and EOS

# Takes the workload, the inferencer's options, the texts per image and the step callback.
_InferenceLoop = Callable[[Workload, dict[str, Any], int, StepCallback], None]


class BenchmarkCase(NamedTuple):
    """A `title`, its work `unit` and its `variants` by name; the first is the reference."""

    title: str
    unit: str
    variants: dict[str, Variant]


@dataclass(frozen=True, kw_only=True)
class BenchmarkSuite:
    """Builds the cases, and writes their model files on demand.

    Attributes:
        workload: The images and expressions.
        batch_size: The number of images in a training step.
        onnx: Whether to add a variant per installed runtime to `answer`, `stream` and `owl`.
        amp: Whether to add a variant with mixed precision.
        compile: Whether, or with which options, that added variant uses `torch.compile`.
    """

    workload: Workload
    batch_size: int
    onnx: bool = False
    amp: bool = False
    compile: bool | dict[str, str] = False

    def iter_cases(self, case_name: str) -> Iterator[BenchmarkCase]:
        """Yield the cases that `--only case_name` selects."""
        title_suffix = f'{TEXTS_PER_IMAGE} expressions per image'
        match case_name:
            case 'answer':
                for model_name, files in prepare_models(self.workload, self.onnx).items():
                    variants = self._build_inference_variants(files, run_inference, 1)
                    yield BenchmarkCase(
                        f'{model_name}: one image, one expression', 'image', variants
                    )
            case 'stream':
                for model_name, files in prepare_models(self.workload, self.onnx).items():
                    variants = self._build_inference_variants(files, _run_stream, TEXTS_PER_IMAGE)
                    yield BenchmarkCase(
                        f'{model_name}: streaming, {title_suffix}', 'expression', variants
                    )
            case 'dino':
                variants = {'Grounding DINO-T': Variant(partial(_run_dino, self.workload))}
                for model_name, files in prepare_models(self.workload).items():
                    variants[model_name] = self._make_variant(
                        model=files.config, weights=files.weights
                    )
                yield BenchmarkCase('One image, one expression', 'image', variants)
            case 'owl':
                variants = self._build_owl_variants()
                yield BenchmarkCase('One image, one expression, open vocabulary', 'image', variants)
            case 'test':
                for model_name, files in prepare_models(self.workload).items():
                    variants = self._build_runner_variants(files, 'test')
                    yield BenchmarkCase(
                        f'{model_name}: testing, {title_suffix}', 'expression', variants
                    )
            case 'train':
                files = prepare_models(self.workload)['IR-VG']
                variants = self._build_runner_variants(files, 'train')
                yield BenchmarkCase("IR-VG: training, the paper's batches", 'expression', variants)
            case 'train-grouped':
                overrides = {'train_dataloader.dataset.texts_per_photo': TEXTS_PER_IMAGE}
                for model_name, files in prepare_models(self.workload).items():
                    variants = self._build_runner_variants(files, 'train', **overrides)
                    yield BenchmarkCase(
                        f'{model_name}: training, {title_suffix}', 'expression', variants
                    )
            case 'starter':
                loops = {'single-image inference': run_inference, 'shuffled records': _run_shuffled}
                for title, loop in loops.items():
                    variants = {
                        '1 expression': self._make_variant(loop, 1),
                        f'{TEXTS_PER_IMAGE} expressions': self._make_variant(loop, TEXTS_PER_IMAGE),
                    }
                    yield BenchmarkCase(f'Starter: {title}', 'image', variants)
            case 'cold':
                variants = {_DEFAULT: Variant(partial(_run_cli, self.workload), count_flops=False)}
                yield BenchmarkCase('Starter: irvg predict from a cold start', 'call', variants)
            case 'loader':
                for model_name, files in prepare_models(self.workload).items():
                    variant = Variant(partial(_run_dataloader, files.config), count_flops=False)
                    title = f'{model_name}: training data loader, one core'
                    yield BenchmarkCase(title, 'image', {_DEFAULT: variant})

    @property
    def _speed_flags(self) -> str:
        """The flags that `amp` and `compile` correspond to, which name the added variant."""
        compile_flag = '--compile' if self.compile is True else '--cuda-graphs'
        return ' '.join(['--amp'] * self.amp + [compile_flag] * bool(self.compile))

    def _make_variant(
        self, loop: _InferenceLoop | None = None, text_count: int = 1, **options: object
    ) -> Variant:
        """Return a variant that runs `loop` (default `run_inference`) with inferencer `options`."""
        return Variant(
            partial(loop or run_inference, self.workload, options, text_count),
            count_flops=not (options.get('compile') or options.get('runtime')),
            amp=bool(options.get('amp')),
        )

    def _build_inference_variants(
        self, files: ModelFiles, loop: _InferenceLoop, text_count: int
    ) -> dict[str, Variant]:
        make_variant = partial(self._make_variant, loop, text_count)
        model_options = {'model': files.config, 'weights': files.weights}
        # The baseline encodes the image again for each expression, so it gets one at a time.
        baseline = self._make_variant(
            loop, 1, model=files.baseline_config, weights=files.weights, cached_photos=0
        )
        variants = {_BASELINE: baseline, _DEFAULT: make_variant(**model_options)}
        if self._speed_flags:
            variants[self._speed_flags] = make_variant(
                **model_options, amp=self.amp, compile=self.compile
            )
        for runtime in list_installed_runtimes() if self.onnx else ():
            variants[RUNTIMES[runtime].display_name] = make_variant(
                model=files.export, runtime=runtime
            )
        return variants

    def _build_owl_variants(self) -> dict[str, Variant]:
        variants = {
            'OWL-ViT B/32': Variant(partial(_run_owl, self.workload)),
            'starter': self._make_variant(),
        }
        if self.onnx:
            export = get_model_files(self.workload, 'starter').export
            run_in_subprocesses([partial(write_unverified_export, export, 'starter')])
            for runtime in list_installed_runtimes():
                name = f'starter in {RUNTIMES[runtime].display_name}'
                variants[name] = self._make_variant(model=export, runtime=runtime)
        return variants

    def _build_runner_variants(
        self, files: ModelFiles, mode: str, **overrides: object
    ) -> dict[str, Variant]:
        has_gpu = torch.cuda.is_available()
        batch_overrides = {'train_dataloader.batch_size': self.batch_size}
        test_batch_size = _BASELINE_GPU_TEST_BATCH_SIZE if has_gpu else 1
        baseline_overrides = batch_overrides | {'test_dataloader.batch_size': test_batch_size}
        overrides |= batch_overrides
        loop = partial(_run_runner, mode)
        variants = {
            _BASELINE: Variant(partial(loop, files.baseline_config, baseline_overrides)),
            _DEFAULT: Variant(partial(loop, files.config, overrides)),
        }
        if self._speed_flags:
            overrides = overrides | {'compile': self.compile}
            if has_gpu:
                overrides |= {f'{split}_dataloader.pin_memory': True for split in ('train', 'test')}
            loop = partial(loop, files.config, overrides, amp=self.amp)
            variants[self._speed_flags] = Variant(loop, count_flops=not self.compile, amp=self.amp)
        return variants


def run_convolution(amp: bool, on_step: StepCallback) -> None:
    """Repeat a compute-bound 3x3 convolution, to measure the peak FLOP rate. Unit: GFLOP."""
    device = get_device()
    dtype = get_amp_dtype(device) if amp else torch.float32
    batch_size = 1 if device == 'cpu' else _CONV_GPU_BATCH_SIZE
    input_size = _CONV_OUTPUT_SIZE + _CONV_KERNEL_SIZE - 1
    feature_shape = batch_size, _CONV_CHANNELS, input_size, input_size
    weight_shape = _CONV_CHANNELS, _CONV_CHANNELS, _CONV_KERNEL_SIZE, _CONV_KERNEL_SIZE
    features, weight = (
        torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in (feature_shape, weight_shape)
    )
    while True:
        F.conv2d(features, weight)
        on_step(FLOPS_PER_MAC * weight.numel() * batch_size * _CONV_OUTPUT_SIZE**2 / 1e9)


def run_inference(
    workload: Workload, options: dict[str, Any], text_count: int, on_step: StepCallback
) -> None:
    """Call an inferencer with `options` on each image and `text_count` texts. Unit: image."""
    inferencer = GroundingInferencer(**options, show_progress=False)
    for path, texts in cycle(zip(workload.image_paths, workload.texts, strict=True)):
        inferencer(path, texts=texts[:text_count])
        on_step(1)


def _build_records(workload: Workload, text_count: int) -> list[Record]:
    pairs = zip(workload.image_paths, workload.texts, strict=True)
    return [Record(str(path), text, None) for path, texts in pairs for text in texts[:text_count]]


def _run_stream(
    workload: Workload, options: dict[str, Any], text_count: int, on_step: StepCallback
) -> None:
    """Stream records that are grouped by image. Unit: expression."""
    inferencer = GroundingInferencer(**options, show_progress=False)
    records = _build_records(workload, text_count)
    while True:
        for prediction_count, prediction in enumerate(inferencer.stream(records), 1):
            if 'error' in prediction:
                raise IrvgError(prediction['error'])
            if prediction_count % text_count == 0:
                on_step(text_count)


def _run_shuffled(
    workload: Workload, options: dict[str, Any], text_count: int, on_step: StepCallback
) -> None:
    """Stream shuffled records, as `irvg predict --input` does. Unit: image."""
    inferencer = GroundingInferencer(**options, cached_photos=0)
    records = _build_records(workload, text_count)[: _SHUFFLED_IMAGE_COUNT * text_count]
    random.Random(0).shuffle(records)
    while True:
        list(inferencer.stream(records))
        on_step(_SHUFFLED_IMAGE_COUNT)


def _run_cli(workload: Workload, on_step: StepCallback) -> None:
    """Run `irvg predict` in a new process. Unit: call."""
    command = [sys.executable, '-m', 'irvg_mm', 'predict', str(workload.image_paths[0]), 'a dog']
    while True:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise IrvgError(result.stderr[-MAX_ERROR_LENGTH:])
        on_step(1)


def _run_dataloader(config_path: Path, on_step: StepCallback) -> None:
    """Load training batches on one thread, as a DataLoader worker does. Unit: image."""
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    config = load_config(config_path)
    with DefaultScope.overwrite_default_scope('mmdet'):
        loader = build_split_dataloader(config, 'train')
    while True:
        for batch in loader:
            on_step(len(batch['inputs']))


class _StepCallbackHook(Hook):
    priority = 'LOWEST'

    def __init__(self, on_step: StepCallback) -> None:
        self.on_step = on_step

    @override
    def _after_iter(
        self, runner: object, batch_idx: int, data_batch: Any = None, *_: object, **__: object
    ) -> None:
        self.on_step(sum(len(sample.expressions) for sample in data_batch['data_samples']))


def _run_runner(
    mode: str, config_path: Path, overrides: dict, on_step: StepCallback, *, amp: bool = False
) -> None:
    """Run the Runner's loop for `mode`, 'train' or 'test'. Unit: expression."""
    config = load_config(config_path, overrides)
    if amp:
        config.optim_wrapper.type = 'AmpOptimWrapper'
        enable_test_amp(config)
    runner = build_runner(config)
    runner.register_hook(_StepCallbackHook(on_step))
    while True:
        runner.train() if mode == 'train' else runner.test()


def _run_dino(workload: Workload, on_step: StepCallback) -> None:
    """Run transformers' Grounding DINO-T with random weights. Unit: image."""
    import transformers

    model = transformers.GroundingDinoForObjectDetection(transformers.GroundingDinoConfig())
    processor = transformers.GroundingDinoImageProcessorPil()
    _run_detector(model, processor, _BERT_TOKEN_IDS, workload, on_step)


def _run_owl(workload: Workload, on_step: StepCallback) -> None:
    """Run transformers' OWL-ViT B/32 with random weights. Unit: image."""
    import transformers

    model = transformers.OwlViTForObjectDetection(transformers.OwlViTConfig())
    processor = transformers.OwlViTImageProcessorPil()
    _run_detector(model, processor, _CLIP_TOKEN_IDS, workload, on_step, _CLIP_MAX_WORDS)


@torch.inference_mode()
def _run_detector(
    model: torch.nn.Module,
    processor: Callable[..., Any],
    token_ids: tuple[list[int], int, list[int]],
    workload: Workload,
    on_step: StepCallback,
    max_words: int | None = None,
) -> None:
    """Run a transformers detector on each image, with dummy `token_ids` for the text."""
    prefix_ids, word_id, suffix_ids = token_ids
    device = get_device()
    model.to(device).eval()
    for path, texts in cycle(zip(workload.image_paths, workload.texts, strict=True)):
        with Image.open(path) as image:
            inputs = processor(images=image.convert('RGB'), return_tensors='pt').to(device)
        word_ids = [word_id] * len(texts[0].split()[:max_words])
        input_ids = torch.tensor([prefix_ids + word_ids + suffix_ids], device=device)
        outputs = model(**inputs, input_ids=input_ids)
        # Include top-1 selection and the device-to-host copy in the timing.
        outputs.pred_boxes[0, outputs.logits[0].amax(1).argmax()].tolist()
        on_step(1)

"""CUDA-specific behavior, emulated on the CPU."""

import math
import threading
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from irvg_mm import GroundingInferencer
from irvg_mm.apis.train import build_runner, evaluate, train
from irvg_mm.models.layers.geometry import compute_giou, compute_iof, compute_iou, scale_extent
from irvg_mm.models.utils.device import disable_cudnn_attention


class CudaDivision(TorchDispatchMode):
    """Divides by a scalar as CUDA does, by multiplying with its reciprocal."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.div.Tensor and isinstance(args[1], int | float):
            return args[0] * (1 / args[1])
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ('canvas', 'grid_size'), [(480, 15), (224, 7), (640, 20), (100, 7), (1333, 42)]
)
@pytest.mark.parametrize('pool', [1, 2, 3, 7])
def test_scale_extent_matches_exact_arithmetic(canvas, grid_size, pool):
    with CudaDivision():
        extent = scale_extent(scale_extent(torch.arange(1, canvas + 1), grid_size, canvas), 1, pool)
    expected = [Fraction(length * grid_size, canvas * pool) for length in range(1, canvas + 1)]
    for scale in (1, 8):  # the feature map, and an upsampled heatmap
        assert (extent * scale).ceil().tolist() == [math.ceil(value * scale) for value in expected]
    assert extent.tolist() == pytest.approx([*map(float, expected)], abs=2e-5)


def test_padding_mask_is_exact_under_cuda_division(build_model):
    heights = torch.tensor([352, 384, 416, 448])
    sizes = torch.stack([torch.full_like(heights, 16), heights], 1)
    tower = build_model().towers['image'].eval()
    with torch.no_grad(), CudaDivision():
        assert ((heights * 30 / 480).ceil() == heights // 16 + 1).all()  # floats add a row
        visual_map = tower(torch.zeros(4, 3, 480, 16), sizes)
    assert (~visual_map.padding).sum((1, 2)).tolist() == [22, 24, 26, 28]


@pytest.mark.parametrize(
    ('compute_overlap', 'mode'),
    [(compute_iou, 'iou'), (compute_giou, 'giou'), (compute_iof, 'iof')],
)
def test_overlaps_match_mmdetection(compute_overlap, mode):
    from mmdet.structures.bbox import bbox_overlaps  # must follow `irvg_mm.compat`

    torch.manual_seed(0)
    boxes = torch.rand(30, 2, 2).sort(1).values.flatten(1)
    boxes = torch.cat([boxes, torch.full((1, 4), 0.5)])  # a box of zero area
    assert compute_overlap(boxes[:, None], boxes).equal(bbox_overlaps(boxes, boxes, mode))


def test_cudnn_attention_is_disabled_in_every_entry_point(make_tiny_config, tmp_path, monkeypatch):
    original_attention, cudnn_flags = F.scaled_dot_product_attention, []

    def spy_on_attention(*args, **kwargs):
        cudnn_flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        return original_attention(*args, **kwargs)

    monkeypatch.setattr(F, 'scaled_dot_product_attention', spy_on_attention)
    config = make_tiny_config(tmp_path, **{'train_cfg.max_epochs': 1})
    checkpoint_path, image = tmp_path / 'epoch_1.pth', np.zeros((40, 40, 3), np.uint8)
    for entry_point in (
        lambda: train(config),
        lambda: evaluate(config, checkpoint_path),
        lambda: GroundingInferencer(checkpoint_path)(image, texts='a dot'),
    ):
        cudnn_flags.clear()
        entry_point()
        assert set(cudnn_flags) == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_cudnn_attention_is_restored_after_last_thread_exits():
    entered, released = threading.Event(), threading.Event()

    @disable_cudnn_attention()
    def wait_for_release():
        entered.set()
        released.wait(60)

    with disable_cudnn_attention():
        (thread := threading.Thread(target=wait_for_release)).start()
        entered.wait(60)
    was_enabled_during_thread = torch.backends.cuda.cudnn_sdp_enabled()
    released.set()
    thread.join()
    assert not was_enabled_during_thread and torch.backends.cuda.cudnn_sdp_enabled()


def test_accumulated_gradients_survive_cuda_graph_replay(build_model, make_batch, monkeypatch):
    """The outputs of a backward graph become `.grad`, and the next replay overwrites them."""
    model, graph_outputs = build_model(**{'decoder.mixture_weight': 0}), []
    batch = make_batch(((96, 96), [('a dot', (0.1, 0.2, 0.5, 0.8))]))
    weight = model.towers['image'].projection.weight

    def run_backward():
        sum(model(**model.data_preprocessor(batch, True), mode='loss').values()).backward()

    def overwrite_graph_outputs():
        while graph_outputs:
            graph_outputs.pop().fill_(torch.nan)

    monkeypatch.setattr(torch.compiler, 'cudagraph_mark_step_begin', overwrite_graph_outputs)
    model.uses_cuda_graphs = True
    run_backward()
    first_gradient = weight.grad.clone()
    graph_outputs.append(weight.grad)
    run_backward()
    assert not graph_outputs
    torch.testing.assert_close(weight.grad, 2 * first_gradient)


def test_train_loop_reseeds_only_nonzero_ranks(make_tiny_config, tmp_path):
    def sample_on_rank(rank, build_loop=True):
        runner = build_runner(make_tiny_config(tmp_path))
        runner._rank = rank
        order = list(runner.train_loop.dataloader.sampler) if build_loop else None
        return torch.rand(()).item(), order

    values, orders = zip(*map(sample_on_rank, [0, 1, 2, 1]), strict=True)
    assert values[0] == sample_on_rank(0, build_loop=False)[0]
    assert len(set(values)) == 3 and values[1] == values[3]
    assert all(order == orders[0] for order in orders)


def test_train_loop_logs_losses_and_gradient_norm(make_tiny_config, tmp_path, monkeypatch):
    original_clip, norms = torch.nn.utils.clip_grad_norm_, []

    def spy_on_clip(*args, **kwargs):
        norms.append(original_clip(*args, **kwargs))
        return norms[-1]

    monkeypatch.setattr(torch.nn.utils, 'clip_grad_norm_', spy_on_clip)
    runner = train(make_tiny_config(tmp_path, **{'train_cfg.max_epochs': 1}))
    logged = {name: history.data[0] for name, history in runner.message_hub.log_scalars.items()}
    assert logged['train/grad_norm'].tolist() == [norm.item() for norm in norms]
    loss_terms = [values for name, values in logged.items() if name.startswith('train/loss_')]
    assert len(norms) == 3 and logged['train/loss'] == pytest.approx(sum(loss_terms))

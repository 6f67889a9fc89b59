import numpy as np
import pytest
import torch

from irvg_mm import GroundingInferencer

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 96, 96, 3), dtype=np.uint8)


@pytest.fixture
def inferencer(checkpoint):
    return GroundingInferencer(checkpoint, cached_photos=2)


def predict_box(inferencer, image):
    """Return the predicted box, and whether the image was a cache miss."""
    calls = []
    with inferencer.model.towers['image'].register_forward_hook(lambda *_: calls.append(1)):
        [prediction] = inferencer(image, texts='a dot')['predictions']
    return prediction['candidate'], bool(calls)


def test_cache_evicts_least_recently_used_image(inferencer):
    results = [predict_box(inferencer, IMAGES[index]) for index in (0, 1, 0, 2, 0, 1)]
    boxes, misses = zip(*results, strict=True)
    assert misses == (True, True, False, True, False, True)
    assert boxes[0] == boxes[2] == boxes[4] != boxes[1] == boxes[5]


def test_cache_misses_after_in_place_image_change(inferencer):
    frame = IMAGES[0].copy()
    predict_box(inferencer, frame)
    frame[50, 50, 0] ^= 1
    _, is_miss = predict_box(inferencer, frame)
    assert is_miss


def run_fused_optimizer_step(tower):
    weight = tower.projection.weight
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=1e-5, fused=True).step()


WEIGHT_UPDATES = {
    'all values': lambda tower: tower.projection.weight.data.neg_(),
    'one value': lambda tower: tower.backbone.conv1.weight.data[3, 1, 2, 1].add_(1e-3),
    'permutation': lambda tower: (weight := tower.backbone.conv1.weight.data).copy_(weight.flip(1)),
    'buffer': lambda tower: tower.backbone.norm1.running_mean.data[1].add_(1e-3),
    'fused optimizer step': run_fused_optimizer_step,
}


@pytest.mark.parametrize('update', WEIGHT_UPDATES)
def test_weight_update_invalidates_cache(inferencer, update):
    predict_box(inferencer, IMAGES[0])
    WEIGHT_UPDATES[update](inferencer.model.towers['image'])
    assert [predict_box(inferencer, IMAGES[0])[1] for _ in range(2)] == [True, False]


def test_amp_prediction_is_close_to_fp32(checkpoint):
    fp32_box, amp_box = (
        predict_box(GroundingInferencer(checkpoint, amp=amp), IMAGES[0])[0] for amp in (False, True)
    )
    assert amp_box != fp32_box
    assert amp_box == pytest.approx(fp32_box, abs=2)

"""A model that combines `DetrQueries` with `PeakQueries`."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from irvg_mm.errors import InputError
from irvg_mm.models import WordQueries
from irvg_mm.structures import DecoderOutput, PaddedImages
from irvg_mm.utils.colors import COLOR_NAMES, classify_pixel_colors

BOX = (0.1, 0.2, 0.5, 0.8)
MIXED_SAMPLES = [
    ((96, 64), [('the red circle', BOX), ('the square', None)]),
    ((9, 96), [('a dot', BOX)]),
]
ABSENT_SAMPLES = [((96, 64), [('the red circle', None)])]
MODEL_OVERRIDES = {
    'image_encoder.num_objects': 5,
    'adapter': dict(type='TowerAdapter', width=32, pool=2),
    'decoder.queries': [dict(type='DetrQueries', object_dims=64), dict(type='PeakQueries')],
    'decoder.presence': 'none',
}


@pytest.fixture
def model(build_model):
    model = build_model(**MODEL_OVERRIDES)
    model.init_weights()
    return model


@pytest.mark.parametrize('samples', [MIXED_SAMPLES, ABSENT_SAMPLES])
def test_loss_reaches_all_parameters_without_device_sync(model, make_batch, samples):
    sync_ops = []

    class SyncRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if torch.Tag.data_dependent_output in op.tags:
                sync_ops.append(op)
            return op(*args, **(kwargs or {}))

    data = model.data_preprocessor(make_batch(*samples), training=True)
    with SyncRecorder():
        losses = model(**data, mode='loss')
    model.parse_losses(losses)[0].backward()
    assert not sync_ops
    assert {'candidate_recall', 'detr_recall', 'peaks_recall'} <= losses.keys()
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


def test_prediction_is_batch_invariant(model, make_batch, predict_candidates):
    long_text = ('the small square above the large red circle on the left', None)
    batch = make_batch(((50, 96), [long_text]), ((96, 64), [long_text, ('the red circle', None)]))
    [expected] = predict_candidates(model, make_batch(*ABSENT_SAMPLES))
    np.testing.assert_allclose(predict_candidates(model, batch)[2], expected, atol=1e-3)


def test_joint_softmax_score_is_one_minus_none_probability(model):
    logits = torch.tensor([[[1.0, 2]]]).log()
    decoder_output = DecoderOutput(torch.eye(4)[None, None, :2], logits, None, ())
    predictions = model.network.decoder.predict(decoder_output)
    assert predictions.boxes.tolist() == [[0, 1, 0, 0]]
    assert predictions.scores.item() == pytest.approx(3 / 4)


def test_classify_pixel_colors_names_prototype_colors():
    rgb = [(9, 9, 9), (128, 128, 128), (250, 250, 250), (200, 20, 20), (250, 140, 0)]
    rgb += [(240, 220, 30), (30, 160, 40), (30, 60, 200), (120, 40, 170), (250, 160, 200)]
    rgb += [(120, 70, 30)]
    [color_indices] = classify_pixel_colors(np.uint8([rgb])[..., ::-1]).tolist()
    assert color_indices == list(range(len(COLOR_NAMES)))


def test_detector_measures_box_colors_on_padded_image(model):
    image = torch.zeros(40, 96, 3, dtype=torch.uint8)
    image[:20, :48, 2] = image[20:, :48, 0] = 255  # the left half is red above blue
    images = PaddedImages(*model.data_preprocessor.pad_images([image.permute(2, 0, 1)]))
    left_half = torch.tensor([[[0.25, 0.5, 0.5, 1]]])
    center, torso, legs = model.towers['image'].detector._measure_colors(images, left_half)[0, 0]
    red, blue = COLOR_NAMES.index('red'), COLOR_NAMES.index('blue')
    assert center[[red, blue]].tolist() == [0.5, 0.5]
    assert torso[red] > 0.9 and legs[blue] == 1


def test_tower_without_detections_is_rejected_at_build(build_model):
    with pytest.raises(InputError, match=r'DetrQueries needs model\.image_encoder\.num_objects'):
        build_model(**MODEL_OVERRIDES | {'image_encoder.num_objects': 0})


def test_word_queries_reject_detr_tower(model):
    source = WordQueries(embed_dims=8, word_dims=32, detector_dims=8)
    with pytest.raises(InputError, match='WordQueries needs'):
        source.check_image_tower(model.towers['image'])

"""Each optimization against the unoptimized baseline, with the same weights and inputs."""

import numpy as np
import pytest
import torch
from torch import nn

import irvg_mm.benchmark.workload  # noqa: F401
from irvg_mm.errors import InputError
from irvg_mm.models.data_preprocessors.data_preprocessor import get_padded_size
from irvg_mm.models.language_models.transformers_encoder import embed_by_length_group

SHORT_EXPRESSION = ('a dot', (0.1, 0.2, 0.5, 0.8))
LONG_EXPRESSION = ('the small square above the large red circle on the left', None)
SINGLE_IMAGE = [((96, 96), [SHORT_EXPRESSION])]
MIXED_IMAGES = [
    ((96, 50), [LONG_EXPRESSION, SHORT_EXPRESSION]),
    ((30, 96), [SHORT_EXPRESSION]),
    ((96, 90), [LONG_EXPRESSION]),
    ((96, 60), [SHORT_EXPRESSION]),
]
PEAK_QUERIES = {'decoder.queries': dict(type='PeakQueries'), 'decoder.presence': 'none'}
BUCKETING = PEAK_QUERIES | {'data_preprocessor.bucket_step': 32}


@pytest.fixture
def build_eval_model(build_model):
    """Build a model that predicts presence, with BatchNorm layers that are not the identity."""

    def build(**overrides):
        model = build_model(**overrides)
        for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
            for tensor in (norm.weight, norm.running_var):
                tensor.data.uniform_(0.5, 1.5)
            for tensor in (norm.bias, norm.running_mean):
                tensor.data.uniform_(-0.3, 0.3)
        model.trained_on_absent.fill_(1)
        return model.eval()

    return build


def preprocess_batch(model, batch):
    inputs = model.data_preprocessor(batch)['inputs']
    return model.data_preprocessor.pad_images(inputs.images), inputs.texts


@pytest.mark.parametrize('overrides', [{}, PEAK_QUERIES], ids=['learned', 'peak'])
@pytest.mark.parametrize('samples', [SINGLE_IMAGE, MIXED_IMAGES], ids=['single', 'mixed'])
def test_optimized_model_matches_baseline(
    build_eval_model, make_batch, predict_candidates, overrides, samples
):
    baseline = build_eval_model(**overrides, type='BaselineIRVG')
    expected = [
        predict_candidates(baseline, make_batch((size, [expression])))[0]
        for size, expressions in samples
        for expression in expressions
    ]
    actual = predict_candidates(build_eval_model(**overrides), make_batch(*samples))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_baseline_pads_to_maximum_sizes(build_eval_model, make_batch):
    model = build_eval_model(**BUCKETING, type='BaselineIRVG')
    images, texts = preprocess_batch(model, make_batch(*MIXED_IMAGES))
    assert images.pixels.shape == (4, 3, 96, 96) and images.pixels.is_contiguous()
    assert texts.tokens.shape == (5, 40)


def test_length_groups_match_single_pass(build_eval_model):
    tower, input_shapes = build_eval_model().towers['text'], []
    lengths = torch.tensor([3, 40, 4] * 20)
    tokens, padding = torch.randint(5, 20, (60, 40)), torch.arange(40) >= lengths[:, None]
    expected = tower(tokens, padding).features
    tower.register_forward_pre_hook(lambda _, inputs: input_shapes.append(inputs[0].shape))
    actual = embed_by_length_group(tower, tokens, padding).features
    assert input_shapes == [(40, 4), (20, 40)]
    assert torch.allclose(actual[~padding], expected[~padding], atol=1e-5)


@pytest.mark.parametrize(
    ('size', 'bucket_step', 'expected'),
    [
        ((480, 640), 160, (480, 640)),
        ((640, 427), 160, (640, 480)),
        ((481, 500), 160, (640, 640)),
        ((1, 448), 160, (160, 640)),
        ((600, 640), 256, (640, 640)),
        ((480, 640), None, (640, 640)),
    ],
)
def test_padded_size_rounds_short_side_up(size, bucket_step, expected):
    assert get_padded_size(*size, 640, bucket_step) == expected


def test_bucketed_predictions_do_not_depend_on_batch(
    build_eval_model, make_batch, predict_candidates
):
    model, batch = build_eval_model(**BUCKETING), make_batch(*MIXED_IMAGES)
    assert len(preprocess_batch(model, batch)[0].buckets) == 3
    expected = np.concatenate(
        [predict_candidates(model, make_batch(sample)) for sample in MIXED_IMAGES]
    )
    np.testing.assert_allclose(predict_candidates(model, batch), expected, atol=1e-3)


def test_pad_to_square_preserves_predictions(build_eval_model, make_batch):
    model = build_eval_model(**BUCKETING)
    images, texts = preprocess_batch(model, make_batch(MIXED_IMAGES[0]))
    visual_map = model.towers['image'](*images)
    square_map = visual_map.pad_to_square()
    assert visual_map.padding.shape == (1, 4, 6) and square_map.padding.shape == (1, 6, 6)
    expected, actual = (
        model.predict_tensors(grid, texts)[0].boxes for grid in (visual_map, square_map)
    )
    assert torch.allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ('overrides', 'expected_message'),
    [
        ({'data_preprocessor.bucket_step': 20}, 'multiples of 32'),
        (BUCKETING | {'image_encoder.backbone.norm_cfg': dict(type='SyncBN')}, 'SyncBN needs'),
    ],
)
def test_bucketing_rejects_invalid_options(build_model, overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        build_model(**overrides).train()


def test_preprocessor_skips_edited_tokens_unless_loss_needs_them(build_model, make_batch):
    outputs = build_model().data_preprocessor(make_batch(*SINGLE_IMAGE), training=True)
    assert outputs['targets'].edited_token_mask is None

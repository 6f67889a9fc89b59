"""IMVF and MFSD against a slow reference implementation of the paper's equations.

The variables follow the paper: f_v is the visual map, f_l the text features, f_g the text-guided
features and f_c the context features.
"""

import pytest
import torch

from irvg_mm.apis.train import train

GIOU_WEIGHT, L1_WEIGHT, BOX_WEIGHT = 3, 7, 2  # of equations 2 and 3
SAMPLES = [
    ((96, 64), [('the red circle', (0.1, 0.2, 0.5, 0.8)), ('the square', None)]),
    ((40, 96), [('a large triangle on the left', (0.3, 0.1, 0.9, 0.6))]),
]


def compute_attention(layer, query, key, value):
    """Apply multi-head attention, one head at a time, to unpadded rows."""
    projections = layer.q_proj(query), layer.k_proj(key), layer.v_proj(value)
    heads = zip(*(projection.chunk(layer.num_heads, 1) for projection in projections), strict=True)
    attended = [
        (query @ key.T / key.shape[1] ** 0.5).softmax(1) @ value for query, key, value in heads
    ]
    return layer.out_proj(torch.cat(attended, 1))


def compute_ffn(layer, features):
    return features + layer.fc2(layer.fc1(features).relu())


def compute_imvf(neck, f_v, positions, f_l):
    """Section 3.2 of the paper: F_m = F_v + F_g + F_c in each stage, and F is their maximum."""
    maps, levels = [], []
    for mtfe, stage in zip(neck.enhancers, neck.stages, strict=True):
        f_l = compute_ffn(mtfe, f_l)
        f_g = compute_attention(stage.text_attention, f_v + positions, f_l, f_l)
        f_c = compute_attention(stage.context_attention, f_g + positions, f_g + positions, f_v)
        f_v = stage.norm(f_v + f_g + f_c)
        maps.append(f_v)
        levels.append(f_l)
    return torch.stack(maps).amax(0), levels


def compute_mfsd(decoder, f_v, positions, fused, levels):
    """Section 3.3 of the paper: yield each stage's boxes and (absent, present) probabilities."""
    [queries] = [parameter for parameter in decoder.parameters() if parameter.shape == (3, 64)]
    for stage, f_l in zip(decoder.stages, levels, strict=True):
        text_queries = stage.text_norm(compute_attention(stage.text_attention, queries, f_l, f_l))
        attended = compute_attention(stage.map_attention, text_queries, fused + positions, f_v)
        queries = stage.norm(compute_ffn(stage.ffn, stage.map_norm(queries + attended)))
        yield decoder.box_head(queries).sigmoid(), decoder.presence_head(queries).softmax(1)


def convert_to_xyxy(box):
    x, y, width, height = box.tolist()
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def compute_giou(box1, box2):
    def compute_area(x1, y1, x2, y2):
        return max(x2 - x1, 0) * max(y2 - y1, 0)

    intersection = compute_area(*map(max, box1[:2], box2[:2]), *map(min, box1[2:], box2[2:]))
    enclosing_area = compute_area(*map(min, box1[:2], box2[:2]), *map(max, box1[2:], box2[2:]))
    union = compute_area(*box1) + compute_area(*box2) - intersection
    return intersection / union - (enclosing_area - union) / enclosing_area


@pytest.fixture
def model(build_model):
    model = build_model(**{'decoder.num_queries': 3, 'decoder.mixture_weight': 0})
    model.trained_on_absent.fill_(1)
    return model.eval().requires_grad_(False)


@pytest.fixture
def reference_outputs(model, make_batch):
    """The image size, ground-truth box, fused map and MFSD stage outputs of each expression."""
    results = []
    for size, expressions in SAMPLES:
        for text, box in expressions:
            batch = make_batch((size, [(text, box)]))
            visual_map = model.towers['image'](*model.data_preprocessor.pad_images(batch['inputs']))
            valid_mask = ~visual_map.padding.flatten()
            f_v, positions = visual_map.features[0, valid_mask], visual_map.positions[0, valid_mask]
            tokens = torch.tensor([model.towers['text'].tokenizer.encode(text).ids])
            f_l = model.towers['text'](tokens, tokens < 0).features[0]
            fused, levels = compute_imvf(model.network.neck, f_v, positions, f_l)
            stages = list(compute_mfsd(model.network.decoder, f_v, positions, fused, levels))
            results.append((size, box, fused, stages))
    return results


def test_imvf_matches_reference(model, make_batch, reference_outputs):
    fused = model(**model.data_preprocessor(make_batch(*SAMPLES))).fused_map
    for row, (_, _, expected, _) in enumerate(reference_outputs):
        actual = fused.features[row, ~fused.padding[row].flatten()]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_mfsd_predicts_top_query_of_last_stage(
    model, make_batch, reference_outputs, predict_candidates
):
    for actual, (size, _, _, stages) in zip(
        predict_candidates(model, make_batch(*SAMPLES)), reference_outputs, strict=True
    ):
        boxes, probs = stages[-1]
        best_index = probs[:, 1].argmax()
        box = torch.tensor(convert_to_xyxy(boxes[best_index])).clamp(0, 1) * torch.tensor(size * 2)
        assert actual == pytest.approx((*box.tolist(), probs[best_index, 1].item()), abs=1e-3)


def test_losses_match_equations_1_to_3(model, make_batch, reference_outputs):
    l_cls = l_reg = 0
    for _, gt_box, _, stages in reference_outputs:
        for boxes, probs in stages:
            l_cls += -probs[:, int(gt_box is not None)].log().mean() / len(reference_outputs)
            for box in boxes if gt_box else ():
                x1, y1, x2, y2 = gt_box
                gt_cxcywh = torch.tensor([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1])
                giou_loss = 1 - compute_giou(convert_to_xyxy(box), gt_box)
                term = GIOU_WEIGHT * giou_loss + L1_WEIGHT * (box - gt_cxcywh).abs().sum()
                l_reg += term / len(boxes) / 2  # of the three expressions, two have a target
    losses = model(**model.data_preprocessor(make_batch(*SAMPLES), training=True), mode='loss')
    del losses['loss_centerpoint']
    assert losses.pop('loss_existence').item() == pytest.approx(l_cls.item(), rel=1e-4)
    assert model.parse_losses(losses)[0].item() == pytest.approx(
        BOX_WEIGHT * l_reg.item(), rel=1e-4
    )


@pytest.mark.parametrize(
    'decoder', [{}, {'queries': {'type': 'PeakQueries'}, 'presence': 'none'}], ids=['paper', 'plus']
)
def test_short_run_overfits_two_scenes(make_tiny_config, tmp_path, decoder):
    scenes = dict(split='train', num_scenes=2, targets=4, edited_and_swapped=4)
    config = make_tiny_config(
        tmp_path,
        **{f'{split}_dataloader.dataset': scenes for split in ('train', 'test')},
        **dict.fromkeys(('val_dataloader', 'val_cfg', 'val_evaluator', 'param_scheduler')),
        **{'model.decoder': decoder, 'train_cfg.max_epochs': 80, 'default_hooks.checkpoint': None},
    )
    config.train_dataloader.dataset.pipeline = config.test_dataloader.dataset.pipeline
    assert train(config).test()['r_mix'] >= 80

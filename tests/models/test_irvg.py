from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from irvg_mm.errors import InputError
from irvg_mm.models.dense_heads.mfsd_head import build_mixture_embedding
from irvg_mm.models.layers.transformer import Attention
from irvg_mm.structures import DecoderOutput, HeatmapTextIndices, TextFeatures

BOX = (0.1, 0.2, 0.5, 0.8)
MIXED_SAMPLES = [
    ((96, 64), [('the red circle', BOX, 'red circle', 'circle'), ('the square', None)]),
    ((40, 96), [('a large triangle on the left', BOX, 'large triangle on the left')]),
]
ABSENT_SAMPLES = [((96, 64), [('the red circle', None), ('the square', None)])]
PEAK_OVERRIDES = {'decoder.queries': dict(type='PeakQueries')}
MODEL_VARIANTS = [
    *({}, {'neck': None}, {'center_head': None}, {'decoder.mixture_weight': 0}),
    *(PEAK_OVERRIDES, PEAK_OVERRIDES | {'decoder.presence': 'none'}),
]


def compute_losses(model, batch):
    return model(**model.data_preprocessor(batch, training=True), mode='loss')


@pytest.mark.parametrize('overrides', MODEL_VARIANTS, ids=str)
def test_loss_reaches_all_parameters(build_model, make_batch, overrides):
    model = build_model(**overrides)
    sum(compute_losses(model, make_batch(*MIXED_SAMPLES)).values()).backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), name
        # A key bias shifts all attention logits equally, so its gradient is zero.
        assert parameter.grad.any() or name.endswith(('k_proj.bias', 'key.bias')), name


def test_loss_of_all_absent_batch_gives_zero_box_gradients(build_model, make_batch):
    model = build_model()
    losses = compute_losses(model, make_batch(*ABSENT_SAMPLES))
    sum(losses.values()).backward()
    assert losses['loss_box'] == losses['loss_centerpoint'] == 0
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), name
        if 'center_head' in name or 'decoder.box_head' in name:
            assert not parameter.grad.any(), name


def test_prediction_is_batch_and_padding_invariant(build_model, make_batch, predict_candidates):
    model = build_model(**{'decoder.num_queries': 3})
    image_size, text = (96, 64), ('the red circle', None)
    single = predict_candidates(model, make_batch((image_size, [text])))
    long_text = ('the small square above the large red circle on the left', None)
    batched = predict_candidates(
        model, make_batch(((50, 96), [long_text]), (image_size, [long_text, text]))
    )
    np.testing.assert_allclose(batched[2], single[0], atol=1e-3)
    assert np.abs(np.subtract(batched[1], single[0])).max() > 1e-2


def test_image_tower_runs_once_for_many_expressions(build_model, make_batch, predict_candidates):
    model, batch_sizes = build_model(), []
    model.towers['image'].register_forward_hook(
        lambda _, inputs, __: batch_sizes.append(len(inputs[0]))
    )
    predictions = predict_candidates(model, make_batch(((96, 96), [('the circle', None)] * 300)))
    assert batch_sizes == [1]
    np.testing.assert_allclose(predictions, [predictions[0]] * 300, atol=1e-3)


def test_network_ignores_padded_cells(build_model, make_batch):
    model = build_model().eval()
    batch = model.data_preprocessor(make_batch(*MIXED_SAMPLES), training=True)['inputs']
    visual_map = model.towers['image'](*model.data_preprocessor.pad_images(batch.images))
    assert (~visual_map.padding).sum((1, 2)).tolist() == [6 * 4, 3 * 6]
    perturbed = visual_map.features + 9 * visual_map.padding.flatten(1)[..., None]
    before = model.network.ground_expressions(visual_map, batch.texts)
    after = model.network.ground_expressions(visual_map._replace(features=perturbed), batch.texts)
    torch.testing.assert_close(after.decoder_output[:2], before.decoder_output[:2])
    torch.testing.assert_close(after.heatmaps.logits, before.heatmaps.logits)


def test_prediction_is_scaled_to_original_image(build_model, make_batch, predict_candidates):
    model = build_model()
    output_layer = model.network.decoder.box_head[-1]
    output_layer.weight.data.zero_()
    output_layer.bias.data = torch.tensor([0.25, 0.5, 0.3, 0.8]).logit()
    batch = make_batch(((96, 48), [('the circle', None)]))
    batch['data_samples'][0].set_metainfo({'ori_shape': (500, 1000)})
    assert predict_candidates(model, batch)[0][:4] == pytest.approx((100, 50, 400, 450), abs=1e-3)


def test_mrcs_max_pools_heatmaps_per_expression(build_model, make_batch):
    model = build_model().eval()
    batch = model.data_preprocessor(make_batch(*MIXED_SAMPLES), training=True)['inputs']
    # Texts 0 to 2 are the expressions; 3 and 4 are masked copies of 0, and 5 is one of 2.
    assert [indices.tolist() for indices in batch.texts.heatmap_indices] == [
        [0, 2, 3, 4, 5],
        [0, 2, 0, 0, 2],
    ]

    def predict_heatmap(text_indices):
        indices = HeatmapTextIndices(
            torch.tensor(text_indices), torch.zeros(len(text_indices), dtype=torch.long)
        )
        texts = batch.texts._replace(heatmap_indices=indices)
        return model(replace(batch, texts=texts)).heatmaps.logits[0]

    expected = torch.stack([predict_heatmap([index]) for index in (0, 3, 4)]).amax(0)
    torch.testing.assert_close(model(batch).heatmaps.logits[0], expected, atol=1e-4, rtol=0)


def test_mixture_embedding_leaves_expression_outputs_unchanged(build_model, make_batch):
    model = build_model(**{'decoder.num_queries': 3})
    batch = model.data_preprocessor(make_batch(*MIXED_SAMPLES), training=True)['inputs']
    mixed = model(batch).decoder_output
    model.network.decoder.mixture_weight = 0
    unmixed = model(batch).decoder_output
    assert unmixed.noise_logits is None and mixed.noise_logits.shape == mixed.logits.shape
    torch.testing.assert_close(mixed[:2], unmixed[:2], atol=1e-4, rtol=0)


def test_mixture_noise_matches_unpadded_token_statistics():
    torch.manual_seed(0)
    features = torch.tensor([[1.0, 10], [3, 10], [99, 99]]).expand(4000, 3, 2).requires_grad_()
    padding = torch.tensor([False, False, True]).expand(4000, 3)
    noise = build_mixture_embedding(TextFeatures(features, padding)).features[4000:]
    assert noise.mean((0, 1)).tolist() == pytest.approx([2, 10], abs=0.05)
    assert noise.std((0, 1)).tolist() == pytest.approx([1, 0], abs=0.05)
    assert not torch.autograd.grad(noise.sum(), features)[0].any()


def test_decoder_predicts_top_query_of_last_stage(build_model):
    boxes = torch.arange(16.0).view(2, 1, 2, 4)
    logits = torch.tensor([[[9.0, 0]], [[0, np.log(3)]]])
    box, score, *_ = build_model().network.decoder.predict(DecoderOutput(boxes, logits, None, ()))
    assert box.tolist() == [[12, 13, 14, 15]] and score.item() == pytest.approx(0.75)


def test_model_predicts_absence_only_after_training_on_absent_target(build_model, make_batch):
    model = build_model()
    model.network.decoder.presence_head.bias.data = torch.tensor([50.0, -50.0])

    def predict_absent():
        with torch.no_grad():
            return model.eval().test_step(make_batch(*ABSENT_SAMPLES))[0].result.prediction

    compute_losses(model, make_batch(MIXED_SAMPLES[1]))
    assert predict_absent().present and predict_absent().score == 1
    compute_losses(model, make_batch(*ABSENT_SAMPLES))
    assert not predict_absent().present


def test_outputs_and_losses_stay_float32_under_bf16(build_model, make_batch):
    model = build_model(**{'decoder.mixture_weight': 0})
    float32_losses = compute_losses(model, make_batch(*MIXED_SAMPLES))
    with torch.autocast('cpu', dtype=torch.bfloat16):
        data = model.data_preprocessor(make_batch(*MIXED_SAMPLES), training=True)
        decoder_output, heatmaps, _ = model(data['inputs'])
        losses = model(**data, mode='loss')
    outputs = [decoder_output.boxes, decoder_output.logits, heatmaps.logits, *losses.values()]
    assert {tensor.dtype for tensor in outputs} == {torch.float32}
    torch.testing.assert_close(losses, float32_losses, rtol=0.1, atol=0.05)


def test_loss_needs_no_device_sync(build_model, make_batch):
    sync_ops = []

    class SyncRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
                sync_ops.append(str(op))
            return op(*args, **(kwargs or {}))

    model = build_model()
    data = model.data_preprocessor(make_batch(*MIXED_SAMPLES), training=True)
    with SyncRecorder():
        model(**data, mode='loss')
        data['targets'].box_count.item()  # a deliberate sync, to check the recorder
    assert sync_ops == ['aten._local_scalar_dense.default']


def test_preprocessor_pads_with_black_and_normalizes_rgb(build_model, make_batch):
    batch = make_batch(((4, 2), [('the circle', None)]))
    batch['inputs'][0][:] = torch.tensor([0, 0, 255])[:, None, None]  # red, in BGR
    pixels = build_model().data_preprocessor.pad_images(batch['inputs']).pixels[0]
    black = [-0.485 / 0.229, -0.456 / 0.224, -0.406 / 0.225]
    assert pixels[:, 1, 3].tolist() == pytest.approx([0.515 / 0.229, *black[1:]])
    assert pixels[:, 2, 3].tolist() == pixels[:, 1, 4].tolist() == pytest.approx(black)


def test_preprocessor_rejects_image_larger_than_canvas(build_model, make_batch):
    with pytest.raises(InputError, match='canvas=96'):
        build_model().test_step(make_batch(((97, 10), [('the circle', None)])))


def test_attention_matches_torch_multihead_attention():
    attention = Attention(8, num_heads=2, dropout=0.0, kv_dims=6)
    reference = torch.nn.MultiheadAttention(8, num_heads=2, kdim=6, vdim=6)
    layers = [attention.q_proj, attention.k_proj, attention.v_proj]
    reference.q_proj_weight, reference.k_proj_weight, reference.v_proj_weight = (
        layer.weight for layer in layers
    )
    reference.in_proj_bias.data = torch.cat([layer.bias for layer in layers])
    reference.out_proj, reference.batch_first = attention.out_proj, True
    query, key, value = torch.randn(2, 3, 8), torch.randn(2, 5, 6), torch.randn(2, 5, 6)
    padding = torch.arange(5) >= torch.tensor([[2], [5]])
    torch.testing.assert_close(
        attention(query, key, value, padding), reference(query, key, value, padding)[0]
    )


@pytest.mark.parametrize(
    ('merge', 'reduction'), [('max', torch.amax), ('sum', torch.sum), ('product', torch.prod)]
)
def test_imvf_merges_stage_outputs(build_model, make_batch, predict_candidates, merge, reduction):
    model, maps, fused = build_model(**{'neck.merge': merge}), [], []
    for stage in model.network.neck.stages:
        stage.register_forward_hook(lambda _, __, output: maps.append(output))
    model.network.neck.register_forward_hook(lambda _, __, output: fused.append(output))
    predict_candidates(model, make_batch(((96, 96), MIXED_SAMPLES[0][1])))
    torch.testing.assert_close(fused[0].fused_map, reduction(torch.stack(maps), 0))
    assert not torch.equal(*fused[0].text_levels)


def test_shift_presence_logit_shifts_scores(build_model, make_batch, predict_candidates):
    model, batch = build_model(), make_batch(*ABSENT_SAMPLES)
    before = torch.tensor(predict_candidates(model, batch))
    model.shift_presence_logit(-1.5)
    after = torch.tensor(predict_candidates(model, batch))
    torch.testing.assert_close(after[:, :4], before[:, :4])
    torch.testing.assert_close(after[:, 4], (before[:, 4].logit() - 1.5).sigmoid())

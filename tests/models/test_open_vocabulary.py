"""The starter's architecture, on tiny random towers and, if available, the pretrained ones."""

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope

from irvg_mm import GroundingInferencer
from irvg_mm.apis.config import CONFIG_ROOT, load_config
from irvg_mm.apis.exporting import export_model
from irvg_mm.apis.publish import publish_model
from irvg_mm.apis.train import train
from irvg_mm.deployment.runtimes import RUNTIMES
from irvg_mm.errors import InputError
from irvg_mm.models.detectors.postprocess import find_unmatched_words, select_alternatives
from irvg_mm.models.language_models.open_word_encoder import WordEmbeddingTable
from irvg_mm.models.layers.geometry import compute_cell_coverage
from irvg_mm.models.query_generators.word_queries import select_proposals
from irvg_mm.models.utils.weights import locate_weights
from irvg_mm.records import Record, read_records, write_records
from irvg_mm.structures import OpenWordFeatures

STARTER_CONFIG_PATH = CONFIG_ROOT / 'irvg_plus/irvg-plus_owlvit_siglip2_starter.py'
LONG_TEXT = 'the red circle on the left of the blue square ' * 5


@pytest.fixture
def config(records_path, tmp_path, tiny_starter_overrides):
    records = list(read_records(records_path))
    extra = {'source_text': 'the red circle'}
    records.append(Record('0.png', 'the blue circle', (), kind='attribute', extra=extra))
    records.append(Record('1.png', 'both', records[3].boxes + records[4].boxes))
    write_records(records_path, records)
    overrides = {
        f'{split}_dataloader.dataset.ann_file': str(records_path) for split in ('train', 'val')
    }
    overrides |= {'work_dir': str(tmp_path / 'work'), 'log_level': 'WARNING'}
    overrides |= {'custom_hooks': []}  # FreezeTowersHook rejects random towers
    overrides |= {'train_cfg.max_epochs': 1, 'model.text_encoder.lexicon': str(records_path)}
    config = load_config(STARTER_CONFIG_PATH, tiny_starter_overrides)
    config.merge_from_dict(overrides)
    return config


@pytest.fixture
def model(config):
    init_default_scope('mmdet')
    torch.manual_seed(0)
    model = MODELS.build(config.model)
    model.init_weights()
    return model


def tokenize(tower, texts):
    encodings = tower.tokenizer.encode_batch(texts)
    padding = torch.tensor([encoding.attention_mask for encoding in encodings]) == 0
    return torch.tensor([encoding.ids for encoding in encodings]), padding


def test_word_encoder_matches_separate_unigram_and_bigram_passes(model):
    tower = model.towers['text'].eval()

    def embed_phrase(text):
        states = tower.model(input_ids=tokenize(tower, [text])[0]).last_hidden_state
        return torch.nn.functional.normalize(tower.text_projection(states[0, -1]), dim=0)

    features = tower(*tokenize(tower, ['the red circle', LONG_TEXT])).features
    unigrams, bigrams, _, word_end_flags = OpenWordFeatures.unpack(features, owlvit_dims=16)
    assert features.shape[1] == len(LONG_TEXT.split()) + 2  # the BOS and EOS tokens
    for index, bigram in ((1, 'the'), (2, 'the red'), (3, 'red circle')):
        assert torch.allclose(unigrams[0, index], embed_phrase(bigram.split()[-1]), atol=1e-5)
        assert torch.allclose(bigrams[0, index], embed_phrase(bigram), atol=1e-5)
    assert torch.allclose(bigrams[1, -2], embed_phrase('blue square'), atol=1e-5)
    assert word_end_flags[0, :6, 0].tolist() == [0, 1, 1, 1, 0, 0]


def test_word_table_regresses_out_of_vocabulary_words():
    table = WordEmbeddingTable(num_words=400, input_dims=2, output_dims=1)
    inputs = 10 * torch.randn(300, 2, generator=torch.Generator().manual_seed(0))
    keys = torch.tensor([[index + 1, 0, 0] for index in range(300)])
    targets = 2 * inputs[:, :1] - inputs[:, 1:]
    table.fit(keys, inputs, targets)
    outputs = table(torch.tensor([[8, 0, 0], [8, 9, 0]]), torch.tensor([[3.0, 1.0]] * 2))
    assert outputs[:, 0].tolist() == pytest.approx([targets[7].item(), 5], abs=0.01)


def test_cell_coverage_splits_box_area_over_cells():
    coverage = compute_cell_coverage(torch.tensor([0.25, 0.0, 1.0, 0.5]), 2)
    assert coverage.tolist() == pytest.approx([1 / 3, 2 / 3, 0, 0], abs=1e-5)


def test_select_proposals_applies_nms_and_box_voting():
    boxes_xyxy = torch.tensor([[[0, 0, 0.4, 0.4], [0, 0, 0.5, 0.4], [0.6, 0.6, 1, 1]]])
    indices, voted_boxes = select_proposals(torch.tensor([[3.0, 1.0, 0.5]]).log(), boxes_xyxy, 2)
    assert indices.tolist() == [[0, 2]]
    assert voted_boxes.flatten().tolist() == pytest.approx([0, 0, 0.425, 0.4, 0.6, 0.6, 1, 1])


def test_prediction_is_batch_invariant(model, make_batch, predict_candidates):
    expressions = [('the red circle', None), (LONG_TEXT, None), ('square', None), ('?', None)]
    batched = predict_candidates(
        model, make_batch(((90, 60), expressions), ((50, 70), expressions[:1]))
    )
    single = [
        predict_candidates(model, make_batch(((90, 60), [expression])))[0]
        for expression in expressions
    ]
    assert np.allclose(batched[:4], single, atol=1e-3)


def test_loss_reaches_all_trainable_parameters(model, make_batch):
    box = (0.1, 0.1, 0.6, 0.6)
    batch = make_batch(((90, 60), [('red circle', box), ('square', None), ('both', [box, box])]))
    losses = model._run_forward(model.data_preprocessor(batch, training=True), mode='loss')
    model.parse_losses(losses)[0].backward()
    gradients = {
        name: parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    assert not any('_encoder.' in name for name in gradients)
    assert all(grad is not None and grad.isfinite().all() for grad in gradients.values())


def test_preprocessor_marks_edited_tokens_of_hard_negatives(model, make_batch):
    batch = make_batch(((90, 60), [('the blue circle', None)] * 3))
    source_texts = ['the red circle', 'the red circle', None]
    for expression, source_text in zip(
        batch['data_samples'][0].expressions, source_texts, strict=True
    ):
        expression.record.extra['source_text'] = source_text
    batch['data_samples'][0].expressions[1].record.kind = 'swap'
    edited_mask = model.data_preprocessor(batch, training=True)['targets'].edited_token_mask
    assert edited_mask.nonzero().tolist() == [[0, 2]]


def test_unmatched_words_keep_spelling_and_sort_by_probability(model):
    tokenizer, text = model.towers['text'].tokenizer, 'The RED top-left circle'
    mismatch_probs = [0, 0.1, 0.6, 0.2, 0, 0.9, 0.3, 0]
    assert find_unmatched_words(text, mismatch_probs, tokenizer) == ('top-left', 'RED')
    assert find_unmatched_words(text, [prob / 2 for prob in mismatch_probs], tokenizer) == (
        'top-left',
    )


def test_select_alternatives_suppresses_overlapping_boxes():
    ranked_boxes = np.array(
        [[0, 0, 9, 9, 0.6], [0, 0, 9, 8, 0.2], [9, 9, 20, 20, 0.1], [30, 0, 40, 9, 0]]
    )
    assert select_alternatives(ranked_boxes, [(0, 0, 9, 9)], 1) == [
        {'box': [9, 9, 20, 20], 'score': 0.1}
    ]
    assert len(select_alternatives(ranked_boxes, [(0, 0, 9, 9)], 5)) == 2


def test_published_model_reports_unmatched_words_and_alternatives(config, tmp_path):
    train(config)
    published_path = publish_model(tmp_path / 'work/epoch_1.pth', tmp_path / 'mine.pth').path
    assert str(tmp_path).encode() not in published_path.read_bytes()
    inferencer = GroundingInferencer(published_path)
    image_path = tmp_path / '0.png'
    [absent] = inferencer(image_path, texts='a green circle', pred_score_thr=1, top_k=2)[
        'predictions'
    ]
    assert {*absent['unmatched']} <= {'a', 'green', 'circle'} and absent['unmatched']
    scores = [absent['score'], *(alternative['score'] for alternative in absent['alternatives'])]
    assert len(scores) == 3 and scores == sorted(scores, reverse=True)
    [present] = inferencer(image_path, texts='a green circle', pred_score_thr=0)['predictions']
    assert not {'unmatched', 'alternatives'} & present.keys()


def test_load_from_other_architecture_needs_allow_partial_load(config, checkpoint):
    config.load_from = str(checkpoint)
    with pytest.raises(
        InputError, match=r'provides only \d+ of the \d+ trainable.*allow_partial_load'
    ):
        train(config)
    config.allow_partial_load = True
    assert train(config).loaded_keys


def test_pretrained_towers_match_transformers(real_data_root):
    import transformers

    model_config = load_config(STARTER_CONFIG_PATH).model
    init_default_scope('mmdet')
    image_tower = MODELS.build(model_config.image_encoder).eval()
    text_tower = MODELS.build(model_config.text_encoder).eval()
    image_tower.init_weights()
    reference = transformers.OwlViTForObjectDetection.from_pretrained(text_tower.pretrained).eval()
    weights_path = locate_weights(text_tower.pretrained, text_tower.revision)
    text_tower.load_state_dict(text_tower.read_pretrained(weights_path), strict=False)
    size, owlvit_dims = image_tower.input_size, text_tower.text_projection.out_features
    pixels = torch.nn.functional.interpolate(torch.randn(1, 3, 9, 9), (size, size), mode='bicubic')
    with torch.no_grad():
        tokens, padding = tokenize(text_tower, ['striped xylophonist'])
        expected = reference(tokens, pixels, ~padding, interpolate_pos_encoding=True)
        regions = image_tower(pixels, torch.tensor([[size, size]])).regions
        bigram = text_tower(tokens, padding).features[0, -2, owlvit_dims : 2 * owlvit_dims]
    assert tokens.shape[1] > 4
    tokens, padding = tokenize(text_tower, ['the “red” café \u2013 \U0001f600!'])
    word_end_flags = text_tower(tokens, padding).features[0, :, -1]
    assert word_end_flags.sum() == 3
    shift, scale = regions.extra_features[0][0].T
    logits = (regions.features[0] @ bigram + shift) * scale
    assert torch.allclose(logits, expected.logits[0, :, 0], atol=2e-3)
    assert torch.allclose(regions.boxes, expected.pred_boxes, atol=1e-4)


@pytest.mark.slow
def test_export_matches_unmatched_words_in_each_runtime(config, tmp_path):
    train(config)
    model = tmp_path / 'work/epoch_1.pth'
    export_directory = export_model(model, tmp_path / 'onnx')
    options = dict(texts=['a green circle', LONG_TEXT], pred_score_thr=1, top_k=1)
    expected = GroundingInferencer(model)(tmp_path / '0.png', **options)['predictions']
    for runtime in RUNTIMES:
        inferencer = GroundingInferencer(export_directory, runtime=runtime)
        actual = inferencer(tmp_path / '0.png', **options)['predictions']
        for prediction, expected_prediction in zip(actual, expected, strict=True):
            assert prediction['score'] == pytest.approx(expected_prediction['score'], abs=1e-3)
            assert prediction['unmatched'][0] == expected_prediction['unmatched'][0]

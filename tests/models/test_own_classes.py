"""The parser, selection rules and losses of `OwnClassesIRVG`, on fixed boxes."""

from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from irvg_mm.errors import InputError
from irvg_mm.models.dense_heads.class_finder import RunningNorm
from irvg_mm.models.language_models.expression_parser import ExpressionParser
from irvg_mm.models.losses.open_vocabulary_losses import compute_detection_losses
from irvg_mm.models.task_modules.instance_selection import (
    SUPPRESSED_LOGIT,
    DetectionMatches,
    search_thresholds,
    select_anchor,
    select_instances,
    suppress_duplicates,
)
from irvg_mm.structures import ClassTargets, Detections

CLASSES = ['cell', 'white cell', 'shark', 'corner', 'crabs']
VOCABULARY = """[UNK] [CLS] [SEP] the a cell cells white shark sharks corner on left right top of
    to from leftmost furthest second every both three two largest middle above near not green with
    his hand lowest at . bottom last 2nd farthest closest all small smallest
    board - crabs crab"""
# Three cells from left to right, a duplicate of the second, a low-scoring cell, and a shark.
BOXES_XYXY = torch.tensor(
    [
        [0.10, 0.60, 0.20, 0.70],
        [0.40, 0.35, 0.60, 0.55],
        [0.80, 0.05, 0.90, 0.15],
        [0.41, 0.35, 0.61, 0.55],
        [0.00, 0.00, 0.05, 0.05],
        [0.70, 0.20, 0.95, 0.40],
    ]
)
LOGITS = torch.full((len(CLASSES), 6), -6.0)
LOGITS[0, :5] = torch.tensor([1.5, 4.0, 2.5, 3.0, -2.5])
LOGITS[2, 5] = 3.0


def make_parser(classes):
    ids = {word: index for index, word in enumerate(VOCABULARY.split())}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token='[UNK]'))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(('[SEP]', 2), ('[CLS]', 1))
    is_alphanumeric = torch.tensor([word.isalpha() or word == '[UNK]' for word in ids])
    tower = SimpleNamespace(
        tokenizer=tokenizer,
        ends_word=torch.ones_like(is_alphanumeric),
        is_alphanumeric=is_alphanumeric,
    )
    return ExpressionParser(classes, tower), tokenizer


def parse_text(text, padding_length=0):
    parser, tokenizer = make_parser(CLASSES)
    tokens = torch.tensor([tokenizer.encode(text).ids + [0] * padding_length])
    return parser(tokens, torch.arange(tokens.shape[1])[None] >= tokens.shape[1] - padding_length)


def select_indices(text, padding_length=0):
    parsed = parse_text(text, padding_length)
    logits, boxes_xyxy = suppress_duplicates(LOGITS[parsed.subject], BOXES_XYXY[None])
    anchor = select_anchor(LOGITS[parsed.anchor], BOXES_XYXY[None])
    selection = select_instances(
        parsed, logits, boxes_xyxy, torch.ones_like(logits), anchor, torch.zeros(2)
    )
    indices = [
        selection.best_indices.item(),
        *selection.additional_probs[0].nonzero()[:, 0].tolist(),
    ]
    return sorted(indices) if selection.scores.item() >= 0.5 else []


@pytest.mark.parametrize(
    ('text', 'indices'),
    [
        ('the cell', [1]),
        ('the white cell', []),
        ('the leftmost cell', [0]),
        ('cell furthest to the right .', [2]),
        ('the second cell from the left', [1]),
        ('the lowest cell', [0]),
        ('the largest cell', [1]),
        ('the middle cell', [1]),
        ('the cell at the top right', [2]),
        ('every cell', [0, 1, 2]),
        ('the cells', [0, 1, 2]),
        ('two cells', [1, 2]),
        ('three cells', [0, 1, 2]),
        ('the two leftmost cells', [0, 1]),
        ('the two smallest cells', [0, 2]),
        ('all small cells', [0, 2]),
        ('the cells at the bottom', [0]),
        ('the leftmost of the cells', [0]),
        ('the last cell from the left', [2]),
        ('the 2nd cell from the left', [1]),
        ('the cell farthest from the shark', [0]),
        ('the cell closest to the shark', [2]),
        ('the leftmost cell on the board', [0]),
        ('the shark on the left of the board', [5]),
        ('both sharks', []),
        ('every shark', [5]),
        ('the shark on the right', [5]),
        ('the shark on the left', []),
        ('the leftmost shark', [5]),
        ('the second shark from the left', []),
        ('the cell above the shark', [2]),
        ('the leftmost cell left of the shark', [0]),
        ('the shark left of the cell', []),
        ('the shark near the white cell', []),
    ],
)
def test_select_instances_applies_position_size_and_count_words(text, indices):
    assert select_indices(text) == select_indices(text, padding_length=3) == indices


@pytest.mark.parametrize(
    ('text', 'subject', 'unparsed'),
    [
        ('the white cell', 1, ''),
        ('the green cell on the left', 0, 'green'),
        ('the left shark with his right hand', 2, 'with his right hand'),
        ('the corner', 3, ''),
        ('the corner shark', 2, ''),
        ('the shark at the corner', 2, ''),
        ('the white - cell', 1, ''),
        ('every crab', 4, ''),
        ('the green hand', None, 'green hand'),
        ('the cell not on the left', None, ''),
    ],
)
def test_parser_takes_longest_class_name_and_skips_unknown_words(text, subject, unparsed):
    parsed = parse_text(text)
    assert (parsed.subject.item() if parsed.has_class else None) == subject
    flags = parsed.unparsed_mask[0, 1:-1].tolist()
    assert (
        ' '.join(word for word, flag in zip(text.split(), flags, strict=True) if flag) == unparsed
    )


def test_parser_rejects_class_outside_tokenizer_vocabulary():
    with pytest.raises(InputError, match="cannot tell the class 'squid'"):
        make_parser(['cell', 'squid'])


def test_suppress_duplicates_votes_and_ignores_suppressed_boxes():
    boxes_xyxy = torch.tensor([[[0.0, 0, 1, 1], [0.2, 0, 1.2, 1], [0.55, 0, 1.55, 1]]]) / 2
    logits, voted_boxes = suppress_duplicates(torch.tensor([[20.0, 19.0, 18.0]]), boxes_xyxy)
    assert logits.tolist() == [[20, SUPPRESSED_LOGIT, 18]]
    torch.testing.assert_close(voted_boxes[0, 0], boxes_xyxy[0, :2].mean(0))


def test_detection_loss_is_multi_label_and_downweights_partial_annotation():
    boxes_xyxy = torch.tensor([[[0.1, 0.1, 0.3, 0.3], [0.6, 0.6, 0.9, 0.9]]])
    logits = torch.zeros(1, 2, 3, requires_grad=True)
    targets = ClassTargets(
        boxes_xyxy[:, [0, 0]], torch.eye(3)[None, :2], torch.tensor([[1, 0.25, 1]])
    )
    class_loss, box_loss = compute_detection_losses(
        Detections(logits, boxes_xyxy, boxes_xyxy), targets
    )
    class_loss.backward()
    assert box_loss.item() == pytest.approx(0, abs=1e-6)
    # Six probabilities of 0.5, one of them with weight 0.25.
    assert class_loss.item() == pytest.approx(5.25 * 0.5 * 0.693147)
    assert logits.grad.sign().tolist() == [[[-1, -1, 1], [1, 1, 1]]]


def test_search_thresholds_separates_true_and_false_positives():
    logits = torch.tensor([[1.5, -0.9], [1.2, -1.0], [-0.7, -3.0], [-0.8, -3.0]])
    hits = torch.tensor([[1.0, 0], [1, 0], [0, 0], [0, 0]])
    thresholds = search_thresholds([DetectionMatches(logits, hits, hits.sum(1), torch.ones(4))])
    assert all(-0.3 < value < 0.8 for value in thresholds.tolist())


def test_running_norm_accumulates_statistics_over_batches():
    layer = RunningNorm(1, dropout=0)
    for value in (1.0, 5.0):
        layer(torch.full((1, 7, 1), value))
    assert layer.eval()(torch.tensor([[[1.0], [3.0], [7.0]]])).flatten().tolist() == [-1, 0, 2]

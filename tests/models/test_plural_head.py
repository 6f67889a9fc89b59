"""Expressions with multiple targets."""

import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from irvg_mm.apis.train import build_runner
from irvg_mm.errors import InputError
from irvg_mm.models.dense_heads.plural_head import PluralHead
from irvg_mm.records import Record, write_records
from irvg_mm.structures import PluralLogits

LEFT_BOX, RIGHT_BOX = (0.1, 0.2, 0.3, 0.6), (0.6, 0.4, 0.9, 0.8)
EXPRESSIONS = [('the red circle', [LEFT_BOX, RIGHT_BOX]), ('the square', LEFT_BOX), ('a dot', None)]
SAMPLE = ((96, 64), EXPRESSIONS)
PLURAL_OVERRIDES = {'decoder.several_targets': True}
PEAK_OVERRIDES = PLURAL_OVERRIDES | {
    'decoder.queries': dict(type='PeakQueries'),
    'decoder.presence': 'none',
}


def compute_losses(model, batch):
    return model(**model.data_preprocessor(batch, training=True), mode='loss')


@pytest.mark.parametrize(
    'overrides', [PLURAL_OVERRIDES | {'decoder.num_queries': 4}, PEAK_OVERRIDES], ids=str
)
def test_model_overfits_two_one_and_zero_targets(build_model, make_batch, overrides):
    model, batch = build_model(**overrides, **{'decoder.mixture_weight': 0}), make_batch(SAMPLE)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for _ in range(100):
        optimizer.zero_grad()
        model.parse_losses(compute_losses(model, batch))[0].backward()
        optimizer.step()
        scheduler.step()
    assert all(parameter.grad is not None for parameter in model.parameters())

    with torch.no_grad():
        samples = model.eval().test_step(batch)
    for sample, gt_boxes in zip(samples, ([LEFT_BOX, RIGHT_BOX], [LEFT_BOX], []), strict=True):
        instances = sample.pred_instances
        normalized_boxes = sorted((instances.bboxes / torch.tensor([96, 64] * 2)).tolist())
        assert normalized_boxes == [pytest.approx(box, abs=0.05) for box in gt_boxes]
        assert instances.scores.tolist() == sorted(instances.scores.tolist(), reverse=True)


@pytest.mark.parametrize(
    ('plural_logit', 'trained_on_multiple', 'expected'), [(1, 1, 0.75), (-1, 1, 0), (1, 0, 0)]
)
def test_plural_head_needs_plural_text_and_applies_nms(plural_logit, trained_on_multiple, expected):
    head = PluralHead(8, 8)
    head.trained_on_multiple.fill_(trained_on_multiple)
    # The best box, its duplicate, a second object, its duplicate, and a non-member.
    boxes = torch.tensor([[[x, 0.5, 0.2, 0.2] for x in (0.2, 0.21, 0.5, 0.5, 0.8)]])
    member_logits = torch.tensor([[[3.0, 3, 3, 3, 1 / 3]]]).log()
    logits = PluralLogits(torch.tensor([plural_logit]), member_logits)
    probs = head.predict(logits, boxes, torch.tensor([[5.0, 4, 3, 3, 2]]))
    assert probs[0].tolist() == pytest.approx([0, 0, expected, 0, 0])


def test_single_target_model_rejects_multiple_targets(build_model, make_batch):
    with pytest.raises(InputError, match='several_targets=True'):
        compute_losses(build_model(), make_batch(SAMPLE))
    with pytest.raises(InputError, match='does not support several_targets=True'):
        build_model(**PLURAL_OVERRIDES, **{'decoder.assigner': dict(type='AllQueriesAssigner')})


@pytest.mark.parametrize(('several_targets', 'record_count'), [(False, 2), (True, 4)])
def test_single_target_config_excludes_and_reports_plurals(
    make_tiny_config, records_path, several_targets, record_count, capfd
):
    box = (10.0, 20.0, 35.0, 60.0)
    records = [Record('0.png', 'the dot', (box,)), Record('0.png', 'a square', ())]
    records.append(Record('0.png', 'the dots', (box, (50.0, 20.0, 75.0, 60.0))))
    records.append(Record('0.png', 'both squares', (), extra={'family': 'plural'}))
    write_records(records_path, records)
    overrides = {'model.decoder.several_targets': several_targets}
    config = make_tiny_config(records_path.parent, **overrides)
    pipeline = config.test_dataloader.dataset.pipeline
    config.train_dataloader.dataset = dict(
        type='GroundingDataset', ann_file=str(records_path), pipeline=pipeline
    )
    assert len(build_runner(config).train_dataloader.dataset.table) == record_count
    assert ('excluded 2 of 4 records' in capfd.readouterr().err) != several_targets


def test_model_accepts_plain_mmdetection_sample(build_model, make_batch):
    model, batch = build_model(**PEAK_OVERRIDES).eval(), make_batch(SAMPLE)
    texts = [text for text, _ in EXPRESSIONS]
    sample = DetDataSample(metainfo={'text': texts, 'ori_shape': (640, 960)})
    sample.gt_instances = InstanceData(
        bboxes=torch.tensor([LEFT_BOX, LEFT_BOX, RIGHT_BOX]) * torch.tensor([96, 64] * 2),
        labels=torch.tensor([1, 0, 0]),
    )
    mmdet_batch = {'inputs': [batch['inputs'][0].contiguous()], 'data_samples': [sample]}
    torch.testing.assert_close(compute_losses(model, mmdet_batch), compute_losses(model, batch))

    model.presence_threshold = 0
    with torch.no_grad():
        actual, reference = model.test_step(mmdet_batch)[1], model.test_step(batch)[1]
    assert isinstance(actual, DetDataSample) and actual.text == 'the square'
    torch.testing.assert_close(actual.pred_instances.bboxes, 10 * reference.pred_instances.bboxes)


def test_decoder_warns_once_if_targets_outnumber_queries(build_model, make_batch, caplog):
    for num_queries, warning_count in ((2, 0), (1, 1)):
        model = build_model(**PLURAL_OVERRIDES, **{'decoder.num_queries': num_queries})
        for _ in range(2):
            compute_losses(model, make_batch(SAMPLE))
        assert caplog.text.count('model.decoder.queries.num_queries') == warning_count


def test_plural_loss_labels_plural_record_with_one_box_as_plural(build_model, make_batch):
    model, outputs = build_model(**PLURAL_OVERRIDES).eval(), []
    [head] = (module for module in model.modules() if isinstance(module, PluralHead))
    head.register_forward_hook(lambda _, __, output: outputs.append(output))
    for family, expected_sign in (('name', 1), ('plural', -1)):
        batch = make_batch(((96, 64), [('every circle', LEFT_BOX)]))
        batch['data_samples'][0].expressions[0].record.extra['family'] = family
        loss = compute_losses(model, batch)['loss_plural']
        [gradient] = torch.autograd.grad(loss, outputs[-1].plural)
        assert gradient.sign().item() == expected_sign

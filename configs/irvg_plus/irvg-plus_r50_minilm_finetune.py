# Fine-tunes starter-coco on your own images: `irvg train` this, then `irvg publish`.
# The log warns that starter-coco lacks the tensors of the peak queries, which are new. If its
# `peaks_recall` still rises at the end, increase train_cfg.max_epochs.
_base_ = [
    '../_base_/models/irvg-plus_r50_minilm.py',
    '../_base_/datasets/cached.py',
    '../_base_/schedules/schedule_frozen.py',
    '../_base_/default_runtime.py',
]
load_from = 'starter-coco'

model = dict(
    data_preprocessor=dict(decode_side=512),
    # Peaks of the unpooled map find objects that DETR never proposes.
    adapter=dict(pool=1),
    decoder=dict(
        queries=[dict(type='DetrQueries'), dict(type='PeakQueries', num_queries=8)],
        loss_box=dict(loss_weight=0.3),
    ),
)

# The three files that `irvg split RECORDS --output-dir data/custom` writes. False alarms are
# generated up to one per two targets, and never on images whose records were generated from boxes.
_dataset_args = dict(data_root='data/custom', false_alarms=['swap', 'edit'], false_alarm_ratio=0.5)
train_dataloader = dict(batch_size=4, dataset=dict(_dataset_args, ann_file='train.jsonl'))
val_dataloader = dict(dataset=dict(_dataset_args, ann_file='calibration.jsonl'))
test_dataloader = dict(dataset=dict(_dataset_args, ann_file='test.jsonl', false_alarms=None))
train_cfg = dict(max_epochs=3)
auto_scale_lr = dict(base_batch_size=4)

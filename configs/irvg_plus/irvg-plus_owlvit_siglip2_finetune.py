# The template of `irvg finetune` (see docs/finetuning.md), which sets the `classes` of the model
# and the datasets, the data directory, the input sizes and the number of epochs.
_base_ = [
    '../_base_/models/irvg-plus_owlvit_siglip2.py',
    '../_base_/datasets/records.py',
    '../_base_/schedules/schedule_frozen.py',
    '../_base_/default_runtime.py',
]
load_from = 'starter'
allow_partial_load = True  # the starter has no ClassFinder weights

_dinov2 = dict(
    pretrained='facebook/dinov2-small', revision='ed25f3a31f01632728cabb09d1542f84ab7b0056'
)
_classes = ['thing']
model = dict(
    type='OwnClassesIRVG', classes=_classes, image_encoder=dict(detailer=dict(_dinov2, size=448))
)

# No augmentation, so the towers run once per image.
_pipeline = [dict(type='ResizeLongSide', size=640), dict(type='PackGroundingInputs')]
_dataset_args = dict(data_root='data/custom', pipeline=_pipeline)
_class_dataset_args = dict(_dataset_args, type='ClassDataset', classes=_classes)
train_dataloader = dict(
    batch_size=4, num_workers=0, dataset=dict(_class_dataset_args, ann_file='train.jsonl')
)
val_dataloader = dict(
    num_workers=0,
    sampler=dict(round_up=True),  # the same number of steps on every rank
    dataset=dict(_class_dataset_args, ann_file='calibration.jsonl'),
)
test_dataloader = dict(
    batch_size=1, num_workers=0, dataset=dict(_dataset_args, ann_file='test.jsonl')
)

train_cfg = dict(max_epochs=12)
val_cfg = dict(type='ClassValLoop')
optim_wrapper = dict(optimizer=dict(lr=3e-3), clip_grad=dict(max_norm=2.0))
auto_scale_lr = dict(base_batch_size=4)
custom_hooks = [*_base_.custom_hooks, dict(type='LossEarlyStoppingHook')]
# A checkpoint includes the towers (1 GB), so it is written only at the end and on Ctrl-C.
default_hooks = dict(checkpoint=dict(interval=-1, max_keep_ckpts=1, save_best=None))

# The starter's architecture at full size, on the RefCOCO family and gRefCOCO. Not yet trained.
_base_ = [
    '../_base_/models/irvg-plus_owlvit_siglip2.py',
    '../_base_/datasets/refcoco-mixed.py',
    '../_base_/schedules/schedule_frozen.py',
    '../_base_/default_runtime.py',
]

_train_files = [*_base_.train_dataloader.dataset.ann_file, 'grefcoco/train.jsonl']
_eval_files = [
    *_base_.test_dataloader.dataset.ann_file,
    *('grefcoco/val.jsonl', 'grefcoco/testA.jsonl', 'grefcoco/testB.jsonl'),
]
_attention_args = dict(num_heads=8)

model = dict(
    text_encoder=dict(lexicon=[f'data/{file}' for file in _train_files], num_words=8192),
    adapter=dict(width=256, pool=1),
    neck=dict(_attention_args, num_stages=4),
    center_head=_attention_args,
    decoder=dict(
        _attention_args,
        num_stages=4,
        hidden_dims=1024,
        queries=dict(num_queries=32, role_dims=256, judge_dims=128),
        loss_box=dict(loss_weight=0.5),
    ),
)

# gRefCOCO's absent targets are rarely hard negatives, so one-word edits are added.
_false_alarm_args = dict(false_alarms=['swap', 'edit'], false_alarm_ratio=0.7)
train_dataloader = dict(
    dataset=dict(
        _false_alarm_args, ann_file=_train_files, skip_photos_of=_eval_files, texts_per_photo=8
    )
)
val_dataloader = dict(
    dataset=dict(_false_alarm_args, skip_photos_of=[file for file in _eval_files if 'test' in file])
)
test_dataloader = dict(dataset=dict(ann_file=_eval_files))
train_cfg = dict(max_epochs=12)
optim_wrapper = dict(optimizer=dict(lr=5e-4))
# The images are cropped and jittered, so their features cannot be cached.
custom_hooks = [dict(type='FreezeTowersHook', epochs=None)]
auto_scale_lr = dict(base_batch_size=16)

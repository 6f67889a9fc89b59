_base_ = [
    '../_base_/models/irvg-plus_r101_bert.py',
    '../_base_/datasets/grefcoco.py',
    '../_base_/schedules/schedule_90e.py',
    '../_base_/default_runtime.py',
]

# Each target needs a query, and distractors need more.
model = dict(decoder=dict(several_targets=True, queries=dict(num_queries=32)))
# gRefCOCO has absent targets of its own, so none are generated. The threshold is not calibrated,
# since val is one of the splits that are reported.
train_dataloader = dict(batch_size=8, dataset=dict(texts_per_photo=4))
default_hooks = dict(checkpoint=dict(save_best='grec_precision'))
auto_scale_lr = dict(base_batch_size=8)

_base_ = [
    '../_base_/models/irvg_r101_bert.py',
    '../_base_/datasets/records.py',
    '../_base_/schedules/schedule_90e.py',
    '../_base_/default_runtime.py',
]

_data = dict(data_root='data', image_root='coco/train2014')
train_dataloader = dict(dataset=dict(_data, ann_file='refcocog-umd/train.jsonl'))
val_dataloader = dict(dataset=dict(_data, ann_file='refcocog-umd/val.jsonl'))
test_dataloader = dict(dataset=dict(_data, ann_file='refcocog-umd/test.jsonl'))

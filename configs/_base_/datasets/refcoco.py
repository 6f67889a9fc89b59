_base_ = './records.py'

_data = dict(data_root='data', image_root='coco/train2014')
_splits = ['refcoco/val.jsonl', 'refcoco/testA.jsonl', 'refcoco/testB.jsonl']
train_dataloader = dict(dataset=dict(_data, ann_file='refcoco/train.jsonl'))
val_dataloader = dict(dataset=dict(_data, ann_file='refcoco/val.jsonl'))
test_dataloader = dict(dataset=dict(_data, ann_file=_splits))

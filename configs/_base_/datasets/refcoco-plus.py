_base_ = './records.py'

_dataset_args = dict(data_root='data', image_root='coco/train2014')
_test_files = ['refcoco+/val.jsonl', 'refcoco+/testA.jsonl', 'refcoco+/testB.jsonl']
train_dataloader = dict(dataset=dict(_dataset_args, ann_file='refcoco+/train.jsonl'))
val_dataloader = dict(dataset=dict(_dataset_args, ann_file='refcoco+/val.jsonl'))
test_dataloader = dict(dataset=dict(_dataset_args, ann_file=_test_files))

_base_ = './records.py'

_dataset_args = dict(data_root='data', image_root='flickr30k/images')
_test_files = ['flickr30k/val.jsonl', 'flickr30k/test.jsonl']
train_dataloader = dict(dataset=dict(_dataset_args, ann_file='flickr30k/train.jsonl'))
val_dataloader = dict(dataset=dict(_dataset_args, ann_file='flickr30k/val.jsonl'))
test_dataloader = dict(dataset=dict(_dataset_args, ann_file=_test_files))

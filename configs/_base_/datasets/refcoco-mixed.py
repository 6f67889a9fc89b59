# The three datasets share COCO images, and each training split has test images of the others.
_base_ = './records.py'

_dataset_args = dict(data_root='data', image_root='coco/train2014')
_dataset_names = ['refcoco', 'refcoco+', 'refcocog-umd']
_val_files = [f'{name}/val.jsonl' for name in _dataset_names]
_eval_files = [
    *('refcoco/val.jsonl', 'refcoco/testA.jsonl', 'refcoco/testB.jsonl'),
    *('refcoco+/val.jsonl', 'refcoco+/testA.jsonl', 'refcoco+/testB.jsonl'),
    *('refcocog-umd/val.jsonl', 'refcocog-umd/test.jsonl'),
]
train_dataloader = dict(
    dataset=dict(
        _dataset_args,
        ann_file=[f'{name}/train.jsonl' for name in _dataset_names],
        skip_photos_of=_eval_files,
    )
)
# A validation image can be a test image of another dataset, and must not select the checkpoint.
val_dataloader = dict(
    dataset=dict(
        _dataset_args,
        ann_file=_val_files,
        skip_photos_of=[file for file in _eval_files if 'test' in file],
    )
)
test_dataloader = dict(dataset=dict(_dataset_args, ann_file=_eval_files))

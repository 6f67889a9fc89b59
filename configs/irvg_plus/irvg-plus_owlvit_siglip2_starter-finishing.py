# The starter's last training stage, which oversamples empty images and non-COCO categories.
_base_ = './irvg-plus_owlvit_siglip2_starter.py'

load_from = 'work_dirs/irvg-plus_owlvit_siglip2_starter/epoch_3.pth'
train_dataloader = dict(dataset=dict(ann_file='data/starter/finishing.jsonl'))
train_cfg = dict(max_epochs=1)
optim_wrapper = dict(optimizer=dict(lr=6e-4))

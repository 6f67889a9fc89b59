# Table 3, second row, and the baseline of Table 4.
_base_ = './irvg_r101_bert_1xb16-90e_refcocog-umd.py'

model = dict(center_head=None)
_base_.train_dataloader.dataset.pipeline.remove(dict(type='MaskReferences', count=3))

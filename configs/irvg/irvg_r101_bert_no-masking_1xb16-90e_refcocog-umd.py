# Table 4, second row: centerpoint supervision from the full text alone.
_base_ = './irvg_r101_bert_1xb16-90e_refcocog-umd.py'

_base_.train_dataloader.dataset.pipeline.remove(dict(type='MaskReferences', count=3))

# The paper's total batch of 16, on 8 GPUs.
_base_ = './irvg_r101_bert_1xb16-90e_refcocog-umd.py'

train_dataloader = dict(batch_size=2)

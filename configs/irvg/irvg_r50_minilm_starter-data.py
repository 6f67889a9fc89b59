# A baseline: the paper's architecture with the size, data and schedule of starter-coco.
_base_ = '../irvg_plus/irvg-plus_r50_minilm_starter.py'

model = dict(
    center_head=dict(loss_centerpoint=dict(loss_weight=5.0)),
    decoder=dict(
        queries=None, presence='existence', mixture_weight=1.0, loss_box=dict(loss_weight=2.0)
    ),
)
_base_.train_dataloader.dataset.pipeline.insert(1, dict(type='MaskReferences', count=1))

default_scope = 'mmdet'
custom_imports = dict(
    imports=['irvg_mm.datasets', 'irvg_mm.models', 'irvg_mm.engine', 'irvg_mm.evaluation']
)
runner_type = 'GroundingRunner'

default_hooks = dict(
    logger=dict(type='LoggerHook', interval=50),
    checkpoint=dict(type='SafeCheckpointHook', interval=1, max_keep_ckpts=2, save_best='r_mix'),
)
env_cfg = dict(
    cudnn_benchmark=False,
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0),
    dist_cfg=dict(backend='nccl'),
)
visualizer = dict(type='Visualizer', vis_backends=[dict(type='LocalVisBackend')])
log_processor = dict(
    type='LogProcessor',
    window_size=50,
    by_epoch=True,
    mean_pattern='.*(loss|time|grad_norm|recall)',
)
log_level = 'INFO'

randomness = dict(seed=0, diff_rank_seed=False)
load_from = None
resume = False

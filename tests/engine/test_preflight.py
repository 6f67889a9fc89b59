import json
import os
import re
import subprocess

LOG_TAIL_CHARS = 3000
# The paper's recipe and pipelines with the tiny model and a records file.
CONFIG = """
_base_ = 'irvg_mm::irvg/irvg_r101_bert_4xb4-90e_refcocog-umd.py'
model = dict({model!r}, _delete_=True)
load_from = {checkpoint!r}
_data = dict(ann_file={records!r}, image_root=None)
_base_.train_dataloader.dataset.pipeline[1].size = 96
_test = dict(_data, pipeline={pipeline!r})
train_dataloader = dict(num_workers=1, dataset=_data)
val_dataloader = dict(num_workers=0, dataset=_test)
test_dataloader = dict(num_workers=0, dataset=_test)
"""


def test_documented_preflight_covers_unfreezing_validation_and_resume(
    repository_root, make_tiny_config, checkpoint, records_path, tmp_path, start_job, monkeypatch
):
    markdown = (repository_root / 'docs/reproducing.md').read_text()
    commands = re.search(r'## \d. Preflight.*?```bash\n(.*?)```', markdown, re.DOTALL)[1]
    tiny_config = make_tiny_config().to_dict()
    (tmp_path / 'user_config.py').write_text(
        CONFIG.format(
            model=tiny_config['model'],
            checkpoint=str(checkpoint),
            records=str(records_path),
            pipeline=tiny_config['test_pipeline'],
        )
    )
    # These stubs only print their arguments; test_distributed.py runs the real ones.
    script_stubs = (
        'tools/dist_train.sh() { echo train "$1" "${@:3}"; }\n'
        'tools/dist_test.sh() { echo test "$1" "$2" "${@:4}"; }\n'
    )
    env_vars = os.environ | {'CONFIG': 'user_config.py', 'GPUS': '1'}
    output = subprocess.check_output(
        ['bash', '-c', script_stubs + commands], env=env_vars, text=True
    )
    *command_lines, last_line = output.splitlines()
    assert last_line == 'preflight passed'
    monkeypatch.chdir(tmp_path)
    log = ''
    for line in command_lines:
        job = start_job(*line.split(), '--launcher', 'pytorch')
        assert job.wait() == [0], job.log_path.read_text()[-LOG_TAIL_CHARS:]
        log += job.log_path.read_text()
    events = ['text: frozen', 'Epoch(val)', 'text: training', 'resumed from', 'Epoch(train) [3]']
    positions = [log.index(event) for event in events]
    assert positions == sorted(positions)
    (metrics_path,) = tmp_path.glob('work_dirs/preflight_*/metrics.json')
    assert json.loads(metrics_path.read_text())['t_acc'] == 100

import json
import os
import re
from pathlib import Path

import pytest

from irvg_mm.datasets import GroundingDataset

SMAPS_PATH = Path('/proc/self/smaps_rollup')
TEXT, RECORD_COUNT = 'the dog ' * 40, 30_000  # 10 MB of text
MAX_COPIED_KILOBYTES = 2_000


def read_private_kilobytes():
    return int(re.search(r'Private_Dirty:\s+(\d+)', SMAPS_PATH.read_text())[1])


@pytest.mark.skipif(not SMAPS_PATH.exists(), reason='reads the Linux memory statistics')
def test_forked_worker_shares_record_table_memory(records_path):
    line = json.dumps(dict(image='0.png', text=TEXT, boxes=[[1, 1, 9, 9]]))
    records_path.write_text(f'{line}\n' * RECORD_COUNT)
    dataset = GroundingDataset(ann_file=records_path, pipeline=[])
    if not (worker_pid := os.fork()):
        initial_kilobytes = read_private_kilobytes()
        total_length = sum(len(record.text) for record in dataset.table)
        copied_kilobytes = read_private_kilobytes() - initial_kilobytes
        os._exit(
            total_length != len(TEXT) * RECORD_COUNT or copied_kilobytes > MAX_COPIED_KILOBYTES
        )
    assert os.waitpid(worker_pid, 0)[1] == 0

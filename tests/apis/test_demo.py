import json

import pytest

from irvg_mm.apis.demo import run_demo
from irvg_mm.cli.main import main
from irvg_mm.records import score_files


def test_demo_writes_report_and_reproducible_outputs(make_tiny_config, tmp_path):
    metrics = run_demo(make_tiny_config(), tmp_path)
    assert json.loads((tmp_path / 'metrics.json').read_text()).items() >= metrics.items()
    page = (tmp_path / 'report.html').read_text()
    data = json.loads(page.partition('application/json">')[2].partition('</script>')[0])
    assert len(data['cases']) == data['record_count'] >= 12
    assert all(
        'heatmap' in case and 'src' in data['images'][case['image_index']] for case in data['cases']
    )
    assert f'<b>{metrics["r_mix"]:.1f}</b>' in page

    records, predictions = str(tmp_path / 'scenes/test.jsonl'), str(tmp_path / 'predictions.jsonl')
    model = str(tmp_path / 'model.pth')
    assert main(['predict', '--input', records, '--output', predictions, '--model', model]) == 0
    assert score_files(records, predictions) == pytest.approx(metrics)

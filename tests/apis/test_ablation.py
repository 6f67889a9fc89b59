from pathlib import Path

import pytest

from irvg_mm.apis.ablation import VARIANTS, get_results_directory, load_variant_config, run_ablation
from irvg_mm.apis.train import train
from irvg_mm.compat import disable_config_formatting
from irvg_mm.evaluation.metrics_file import write_metrics


@pytest.mark.parametrize('name', VARIANTS)
def test_variants_train_for_equal_steps_and_expressions(name, tmp_path):
    config = load_variant_config(VARIANTS[name], steps=2)
    config.merge_from_dict(
        {
            'work_dir': str(tmp_path),
            'param_scheduler': None,
            'env_cfg.mp_cfg': {'mp_start_method': 'fork'},
            'val_dataloader.dataset.num_scenes': 2,
        }
    )
    disable_config_formatting(config)
    runner = train(config)
    kinds = {record.kind for record in runner.train_dataloader.dataset.table}
    assert (runner.iter, len(runner.train_dataloader.dataset.table)) == (2, 128)
    assert (kinds == {None, 'swap'}) == ('IR-VG+' not in name)


def test_ablation_table_shows_mean_and_range(tmp_path):
    for number in range(1, len(VARIANTS) + 1):
        for seed, value in enumerate([10, 20 + number]):
            directory = get_results_directory(tmp_path, 5) / f'variant_{number}_seed_{seed}'
            directory.mkdir(parents=True)
            metrics = dict.fromkeys(['acc', 'r_fad', 'r_mix', 't_acc', 'auroc'], value)
            write_metrics(directory, metrics, Path(__file__), {})
    rows = run_ablation(tmp_path, steps=5, seed_count=2, job_count=1).splitlines()
    assert rows[2].startswith('| Without IMVF | 15.5 (10 to 21) |') and len(rows) == 11

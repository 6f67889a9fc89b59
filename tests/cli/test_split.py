from irvg_mm.cli.main import main


def test_split_output_passes_check(records_path, capsys):
    output_directory = records_path.parent / 'splits'
    argv = ['split', str(records_path), '--output-dir', str(output_directory)]
    assert main([*argv, '--fractions', '0.5', '0.25', '0.25']) == 0
    assert 'train.jsonl: 6 records (50%)' in capsys.readouterr().out
    split_paths = [
        str(output_directory / f'{name}.jsonl') for name in ('train', 'calibration', 'test')
    ]
    assert main(['check', *split_paths]) == 0


def test_split_never_overwrites_input(records_path, capsys):
    source = records_path.rename(records_path.with_name('test.jsonl'))
    assert main(['split', str(source), '--output-dir', str(source.parent)]) == 2
    assert 'would overwrite an input' in capsys.readouterr().err
    assert list(source.parent.glob('*.jsonl')) == [source]


def test_split_warns_about_missing_images_unless_given_their_root(records_path, caplog):
    root = records_path.parent
    (root / 'labels').mkdir()
    source = records_path.rename(root / 'labels/records.jsonl')
    argv = ['split', str(source), '--output-dir', str(root / 'splits')]
    assert main([*argv, '--image-root', str(root)]) == 0
    assert not caplog.records
    assert main(argv) == 0
    assert '4 of 4 images could not be read' in caplog.text

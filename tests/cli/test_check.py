from irvg_mm.cli.main import main
from irvg_mm.records import Record, write_records


def test_check_passes_warnings_and_fails_on_shared_images(records_path, capsys):
    other_path = records_path.with_name('other.jsonl')
    write_records(other_path, [Record('0.png', 'a gong', ())] * 2)
    assert main(['check', str(other_path)]) == 0
    assert capsys.readouterr().out.endswith('0 errors, 1 warning\n')
    argv = ['check', str(records_path), str(other_path)]
    assert main(argv) == 2
    out, err = capsys.readouterr()
    assert '12 records on 4 images' in out
    assert err == f'irvg: error: {other_path}:1: 0.png is also in {records_path}:1\n'
    assert main([*argv, '--allow-shared']) == 0


def test_check_limits_report_unless_all_is_passed(tmp_path, capsys):
    path = tmp_path / 'r.jsonl'
    write_records(path, [Record(f'{n}\x1b.png', 'a gong', ()) for n in range(25)])
    assert main(['check', str(path)]) == 2
    out = capsys.readouterr().out
    assert out.count('cannot read the image') == 10
    assert 'and 15 more' in out and '--image-root' in out and '\x1b' not in out
    assert main(['check', str(path), '--all']) == 2
    assert capsys.readouterr().out.count('cannot read the image') == 25
    assert main(['check', str(path), '--no-photos']) == 0

from pathlib import Path

from irvg_mm.records import Record


def test_flickr30k_merges_boxes_of_one_entity(run_convert, run_failing_convert):
    format_box = (
        '<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>'.format
    )
    files = {
        'Sentences/9.txt': '[/EN#1/other Two jugs] , [/EN#2/a/b one teal] , in [/EN#3/scene fog] .',
        'Annotations/9.xml': (
            '<annotation><size><width>64</width><height>48</height></size>'
            f'<object><name>1</name>{format_box(1, 6, 9, 20)}</object>'
            f'<object><name>1</name><name>2</name>{format_box(5, 2, 30, 9)}</object>'
            '<object><name>3</name><scene>1</scene></object></annotation>'
        ),
        'val.txt': '9\n',
        'test.txt': '10\n',
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    records, stdout = run_convert('flickr30k', '.', '--split', 'val')
    assert records == [
        Record('9.jpg', 'Two jugs', ((1, 2, 30, 20),), 64, 48),
        Record('9.jpg', 'one teal', ((5, 2, 30, 9),), 64, 48),
    ]
    assert 'skipped 1 (phrase without a box), such as "fog"' in stdout
    assert '10.txt' in run_failing_convert('flickr30k', '.', '--split', 'test')

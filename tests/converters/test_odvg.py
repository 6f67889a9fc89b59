import json
from pathlib import Path

import pytest

BOX, OTHER_BOX = (0.1, 2, 0.3, 32), (5, 5, 9, 9)


def test_odvg_reads_referring_grounding_and_detection_entries(run_convert, run_failing_convert):
    regions = [dict(phrase=['red', 'jugs'], bbox=[BOX, OTHER_BOX]), dict(phrase='mug', bbox=BOX)]
    entries = [
        {'referring': [{'bbox': BOX, 'phrase': ['a', 'b']}]},
        {'grounding': {'regions': regions}},
        {'detection': {'instances': [dict(bbox=box, category='cup') for box in (BOX, OTHER_BOX)]}},
    ]
    lines = [json.dumps({'filename': 'a.jpg'} | entry) for entry in [*entries, {}]]
    Path('a.json').write_text('\n'.join(lines))
    assert 'a.json:4: expected an object with filename' in run_failing_convert('odvg', 'a.json')
    Path('a.json').write_text('\n'.join(lines[:3]))
    records, _ = run_convert('odvg', 'a.json')
    assert [(record.text, record.boxes) for record in records] == [
        ('a', (BOX,)),
        ('b', (BOX,)),
        ('red jugs', (BOX, OTHER_BOX)),
        ('mug', (BOX,)),
        ('cup', (BOX, OTHER_BOX)),
    ]


def convert_captions(run_convert, *lines):
    """Convert `lines` of (caption, *phrases), giving each phrase a distinct box."""
    with Path('a.jsonl').open('w') as stream:
        for row, (caption, *phrases) in enumerate(lines):
            regions = [
                dict(phrase=phrase, bbox=[row, n, 50, 50]) for n, phrase in enumerate(phrases)
            ]
            entry = dict(filename='a.png', grounding=dict(caption=caption, regions=regions))
            print(json.dumps(entry), file=stream)
    records, stdout = run_convert('odvg', 'a.jsonl')
    return [record.text for record in records], stdout


@pytest.mark.parametrize(
    ('caption', 'phrase', 'is_head'),
    [
        ('the man in the red shirt', 'man', True),
        ('The tall Man beside a man.', 'man', True),
        ('left glass bottle', 'bottle', True),
        ('the standing man', 'man', True),
        ('a small striped tent near the river', ['a small', 'tent'], True),
        ('a dog near a small striped tent', ['a small', 'tent'], False),
        ('a dog runs past a tree', 'a tree', False),
        ('dog chases ball', 'ball', False),
        ('a dog and a cat', 'a dog', False),
        ('cat . dog . bird', 'cat', False),
        ('is it red?', 'bus', False),
        ('two women watch children play', 'children', False),
        ("the man's hat lies on the table", 'man', False),
        ('man throw frisbee', 'frisbee', False),
        ('a dog bowl on the floor', 'dog', False),
        ('A man rides past while two dogs watch', 'A man', False),
    ],
)
def test_odvg_replaces_sole_head_phrase_by_caption(run_convert, caption, phrase, is_head):
    texts, stdout = convert_captions(run_convert, (caption, phrase))
    phrase_text = phrase if isinstance(phrase, str) else ' '.join(phrase)
    assert texts == [caption if is_head else phrase_text]
    assert ('replaced 1 (head phrase by its caption' in stdout) == is_head


def test_odvg_uses_looser_head_test_for_ambiguous_phrase(run_convert):
    head_captions = ['man red shirt', 'the bearded man']
    other_captions = ["the man's hat", 'dog bite man', 'behind man']
    texts, stdout = convert_captions(
        run_convert, *((caption, 'man') for caption in head_captions + other_captions)
    )
    assert texts == head_captions and 'replaced 2 (' in stdout and 'skipped 3 (' in stdout


def test_odvg_skips_ambiguous_non_head_phrase(run_convert):
    texts, stdout = convert_captions(
        run_convert,
        ('the man in a red hat', 'the man', 'hat'),
        ('a kite flies above a bench', 'a kite', 'a bench'),
        ('the man in a blue hat', 'the man', 'hat'),
    )
    assert texts == ['the man in a red hat', 'a kite', 'a bench', 'the man in a blue hat']
    assert 'skipped 2 (ambiguous phrase)' in stdout

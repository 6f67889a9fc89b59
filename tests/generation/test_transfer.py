import random

from PIL import Image

from irvg_mm.generation.transfer import TransferSampler, extract_candidates, parse_source_expression
from irvg_mm.records import Record
from irvg_mm.records.coco import AnnotatedImage, Instance

LEFT, RIGHT = (5, 20, 45, 90), (55, 20, 95, 90)


def test_transfer_sampler_selects_matching_target_and_swaps_to_other_image(tmp_path):
    Image.new('RGB', (100, 100), 'red').save(tmp_path / 'cows.png')
    cows = [Instance('cow', box, False) for box in (LEFT, RIGHT)]
    candidates = extract_candidates(
        AnnotatedImage('cows.png', 100, 100, cows), tmp_path / 'cows.png'
    )
    categories = {candidates[0].record.image: {'cow'}, 'sheep.png': {'sheep'}, 'bus.png': {'bus'}}
    sampler = TransferSampler(candidates, categories, random.Random(0))
    source = parse_source_expression(
        Record('missing.jpg', 'an orange cow on the left', (LEFT,), 100, 100)
    )
    records = [record for _ in range(200) for record in sampler.sample_records(source)]
    targets = [(record.text, record.boxes) for record in records if record.boxes]
    assert {boxes for _, boxes in targets} == {(LEFT,)}
    assert targets.count(('a red cow on the left', (LEFT,))) > 140
    assert {record.image for record in records if record.kind == 'swap'} == {'bus.png'}

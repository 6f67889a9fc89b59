import random
from collections import Counter
from itertools import chain

from irvg_mm.language.parser import find_subject_mention
from irvg_mm.records import Record, read_records
from irvg_mm.records.coco import InstanceLabels, read_coco
from irvg_mm.records.image_identity import normalize_image_name
from irvg_mm.records.record_table import RecordTable
from irvg_mm.robust.generator import FalseAlarmGenerator

SWAPS_PER_IMAGE = 20


def test_instance_labels_prevent_mislabeled_swaps(real_data_root):
    """With -s, this prints the statistics in docs/robust.md."""
    path = real_data_root / 'photos/instances_train.json'
    labels = InstanceLabels(path)
    names = [image.file_name for image in read_coco(path).images if image.instances]
    images = [Record(name, '?', ((0, 0, 1, 1),)) for name in names]
    texts = read_records(real_data_root / 'photos/train_text_only.jsonl')
    sources = [record for record in texts if labels.get_categories(record.image) is None]
    table = RecordTable(chain(images, sources))
    assert len({normalize_image_name(image.image) for image in images}) == len(images)
    generator, rng = FalseAlarmGenerator(table, path), random.Random(0)
    counts = {'baseline': Counter(), 'labels': Counter()}
    for index, image in enumerate(images):
        present = labels.get_categories(image.image)
        for _ in range(SWAPS_PER_IMAGE):
            swaps = {'baseline': rng.choice(sources), 'labels': None}
            while swaps['labels'] is None or swaps['labels'].text == '?':
                swaps['labels'] = generator.sample(index, ['swap'], rng)
            for rule, swap in swaps.items():
                mention = find_subject_mention(swap.text)
                counts[rule]['all'] += 1
                counts[rule]['unknown'] += mention is None
                if mention:
                    counts[rule]['listed'] += mention.category in present
                    counts[rule]['listed person'] += mention.category in present & {'person'}
                    counts[rule]['person'] += mention.category == 'person'
    print(len(images), 'images,', len(sources), 'texts:', counts)
    assert counts['baseline']['listed'] > counts['baseline']['all'] / 10
    assert counts['labels']['listed'] == counts['labels']['unknown'] == 0

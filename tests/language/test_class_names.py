import pytest

from irvg_mm.errors import InputError
from irvg_mm.language.class_names import (
    IS_EXHAUSTIVE_KEY,
    build_class_records,
    find_classes,
    get_record_class,
)
from irvg_mm.records import Record

BOX_A, BOX_B = (0.0, 0.0, 10.0, 10.0), (20.0, 0.0, 30.0, 10.0)


def make_record(text, *boxes, **extra):
    return Record('a.jpg', text, boxes, extra=extra)


def get_class_labels(records, classes):
    return {
        record.text: (record.boxes, record.extra[IS_EXHAUSTIVE_KEY])
        for record in build_class_records(records, classes)
    }


def test_find_classes_merges_singular_and_plural_subjects():
    records_by_image = [[make_record('the rusty valve', BOX_A), make_record('a pump')]] * 3
    records_by_image += [
        [make_record('both valves', BOX_A, BOX_B), make_record('the hose', BOX_B)]
    ] * 2
    assert find_classes(records_by_image) == ['valve']
    assert find_classes([[make_record('the white cell', BOX_A)]] * 5) == ['white cell']
    assert get_record_class(make_record('two rusty valves'), ['valve']) == 'valve'
    assert get_record_class(make_record('the hose near the valve'), ['valve']) is None


def test_class_records_are_exhaustive_only_for_unmodified_names():
    records = [
        make_record('the left valve', BOX_A),
        make_record('the rusty valve', BOX_A),
        make_record('the hose', BOX_B),
    ]
    records += [make_record('a pump'), make_record('two taps'), make_record('a gauge', BOX_A)]
    assert get_class_labels(records, ['valve', 'rusty valve', 'hose', 'pump', 'tap', 'gauge']) == {
        'valve': ((BOX_A,), False),
        'rusty valve': ((BOX_A,), True),
        'hose': ((BOX_B,), True),
        'pump': ((), True),
        'tap': ((), False),
        'gauge': ((BOX_A,), False),
    }


@pytest.mark.parametrize(
    ('partly_labeled', 'exhaustive'), [([], 'fish crab eel'), (['Crab'], 'fish eel'), (True, '')]
)
def test_class_records_are_exhaustive_unless_partly_labeled(partly_labeled, exhaustive):
    objects = {'Fish': [list(BOX_A), list(BOX_B)], 'crab': [list(BOX_B)]}
    extra = dict(family='colour', category='fish', objects=objects, partly_labelled=partly_labeled)
    records = [make_record('the blue fish', BOX_A, **extra)]
    assert find_classes([records] * 5) == ['crab', 'fish']
    labels = get_class_labels(records, ['fish', 'crab', 'eel'])
    assert [boxes for boxes, _ in labels.values()] == [(BOX_A, BOX_B), (BOX_B,), ()]
    assert [
        name for name, (_, is_exhaustive) in labels.items() if is_exhaustive
    ] == exhaustive.split()


@pytest.mark.parametrize('objects', [[list(BOX_A)], {'fish': list(BOX_A)}])
def test_find_classes_rejects_malformed_objects(objects):
    with pytest.raises(InputError, match='"objects"'):
        find_classes([[make_record('the fish', BOX_A, objects=objects)]])


def test_find_classes_rejects_names_that_differ_only_in_case():
    records_by_image = [
        [make_record('the k', BOX_A, objects={name: [list(BOX_A)]})] for name in 'Kk'
    ]
    with pytest.raises(InputError, match='"K" and "k" differ only in case'):
        find_classes(records_by_image)

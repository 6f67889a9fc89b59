import subprocess
import sys

import nltk
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from irvg_mm.errors import InputError
from irvg_mm.language import TaggedWord, lexicon, tag_words, tagging


def get_tags(text):
    return {word.text: word.tag for word in tag_words(text)}


def test_tag_words_returns_tags_and_spans():
    assert tag_words("The  vet's red van.") == (
        TaggedWord('The', 'DT', 0, 3),
        TaggedWord('vet', 'NN', 5, 8),
        TaggedWord("'s", 'POS', 8, 10),
        TaggedWord('red', 'JJ', 11, 14),
        TaggedWord('van', 'NN', 15, 18),
        TaggedWord('.', '.', 18, 19),
    )


def test_tag_words_matches_nltk_tokens():
    text = "a well-fed otter (that isn't the vet's), cannot swim."
    assert [word.text for word in tag_words(text)] == nltk.word_tokenize(text, preserve_line=True)


def test_tag_words_normalizes_curly_apostrophe():
    assert [word.tag for word in tag_words('the vet\u2019s van')] == ['DT', 'NN', 'POS', 'NN']


@settings(derandomize=True, deadline=None)
@given(st.text() | st.text('\'"`\u2019 .,-(ant'))
def test_tag_words_spans_cover_text(text):
    words = tag_words(text)
    assert all(text[word.start : word.end] == word.text for word in words)
    assert ''.join(word.text for word in words) == ''.join(text.split())


HEAD_NOUNS = 'bear sink bowl orange remote monitor can watch stand building skis tie teen zorblat'


@pytest.mark.parametrize(
    'template',
    [
        '{}',
        'the {}',
        'Left {}',
        'small green {} beside a lamp',
        '{} bottom left',
        '{} closest to the lamp',
        '{} resting on a stool',
        'lamp next to {}',
        'the {} and the lamp',
    ],
)
def test_tag_words_tags_head_as_noun(template):
    for head in HEAD_NOUNS.split():
        assert get_tags(template.format(head))[head].startswith('NN'), head


@pytest.mark.parametrize(
    ('text', 'expected'),
    [
        ('rusty stop sign', 'JJ NN NN'),
        ('the orange otter', 'DT JJ NN'),
        ('ORANGE AND WHITE OTTER', 'JJ CC JJ NN'),
        ('otter that is orange', 'NN IN VBZ JJ'),
        ('left otter', 'JJ NN'),
        ('otter at the top left', 'NN IN DT JJ NN'),
        ('otter you can see', 'NN PRP MD VB'),
        ('2 otters', 'CD NNS'),
        ('the taller one', 'DT JJR NN'),
        ('the tallest of them', 'DT NN IN PRP'),
    ],
)
def test_tag_words_disambiguates_by_context(text, expected):
    assert [word.tag for word in tag_words(text)] == expected.split()


def test_tag_words_tags_prenominal_color_as_adjective():
    assert {get_tags(f'{color} van')[color] for color in lexicon.COLORS} == {'JJ'}


def test_tag_words_rejects_unknown_tagger():
    with pytest.raises(InputError, match="unknown tagger 'brill'"):
        tag_words('an otter', 'brill')


@pytest.fixture
def nltk_data_directory(tmp_path, monkeypatch):
    """An empty directory that is NLTK's only data path."""
    monkeypatch.setattr(nltk.data, 'path', [str(tmp_path)])
    tagging._load_perceptron.cache_clear()
    yield tmp_path
    tagging._load_perceptron.cache_clear()


def test_perceptron_tagger_reports_missing_data(nltk_data_directory):
    with pytest.raises(InputError, match='averaged_perceptron_tagger_eng') as error:
        tag_words('an otter', 'perceptron')
    assert '\n' not in str(error.value)


def test_perceptron_tagger_loads_installed_data(nltk_data_directory):
    name = 'averaged_perceptron_tagger_eng'
    directory = nltk_data_directory / 'taggers' / name
    directory.mkdir(parents=True)
    contents = {
        'weights': '{}',
        'tagdict': '{"an": "DT", "otter": "FW"}',
        'classes': '["DT", "FW"]',
    }
    for suffix, content in contents.items():
        (directory / f'{name}.{suffix}.json').write_text(content)
    assert tag_words('an otter', 'perceptron') == (
        TaggedWord('an', 'DT', 0, 2),
        TaggedWord('otter', 'FW', 3, 8),
    )


def test_flip_expression_imports_no_heavy_library():
    script = (
        'import sys; from irvg_mm.language import flip_expression; flip_expression("left otter");'
        'print(sorted({"nltk", "textblob", "torch"} & set(sys.modules)))'
    )
    assert subprocess.check_output([sys.executable, '-c', script], text=True).strip() == '[]'

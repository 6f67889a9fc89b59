import pytest
from tokenizers import Tokenizer, models

from irvg_mm.errors import InputError
from irvg_mm.utils.text import check_expression, detect_text_scripts, detect_vocabulary_scripts


@pytest.mark.parametrize('text', ['a blorp', '7', '#23!', 'le café', 'the 北京 sign', 'dog 🐕'])
def test_check_expression_accepts_supported_text(text):
    assert check_expression(text, {'Latin'}) is None


@pytest.mark.parametrize(
    ('text', 'expected_message'),
    [
        *((text, 'no letter or digit') for text in ('!!', '🐕', '_', '1\ufe0f\u20e3', '\u2139')),
        ('2只狗!', 'in Han script'),
        ('赤いペン', 'in Han and Kana script'),
        ('собака', 'in Cyrillic script'),
        ('\xb5', 'in Greek script'),
        ('\u2122', 'no letter or digit'),
        ('٤٢', 'in Arabic script'),
        ('a \ud83d', 'U.D83D'),
        (None, 'must be a string'),
    ],
)
def test_check_expression_rejects_unsupported_text(text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        check_expression(text, {'Latin'})


@pytest.mark.parametrize('text', ['\uff52\uff45\uff44', '\U0001d41d\U0001d428', '\uff17'])
def test_check_expression_normalizes_styled_characters(text):
    assert check_expression(text, {'Latin'}) is None
    assert detect_text_scripts([text]) <= {'Latin'}


def test_detect_text_scripts_ignores_rare_script():
    assert detect_text_scripts(['the sign that says 北京', '7']) == {'Latin'}
    assert detect_text_scripts(['a dog', '穿T恤的人']) == {'Latin', 'Han'}


def test_detect_vocabulary_scripts_ignores_single_letters():
    def detect_scripts(*tokens):
        words = [f'word{number}' for number in range(900)] + list(tokens)
        ids = {word: number for number, word in enumerate(words)}
        return detect_vocabulary_scripts(Tokenizer(models.WordLevel(ids, unk_token='word0')))

    cyrillic = [chr(0x430 + number) for number in range(30)]
    han = [chr(0x4E00 + number) for number in range(300)]
    assert detect_scripts(*cyrillic, *han[:20]) == {'Latin'}
    assert detect_scripts(*(letter * 2 for letter in cyrillic), *han) == {
        'Latin',
        'Cyrillic',
        'Han',
    }

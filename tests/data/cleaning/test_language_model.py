"""Language identification by naive Bayes, against a plain statement of its n-grams."""

import pyarrow as pa
import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from smokyquartz.core.text.characters import character_table
from smokyquartz.core.text.kernel import view_strings
from smokyquartz.data.cleaning.language_model import _word_ngrams, guess_languages

SENTENCES = {
    "de": "Der Zug kam heute wegen des starken Schneefalls eine halbe Stunde später an.",
    "es": "El tren llegó esta mañana con media hora de retraso por culpa de la nieve.",
    "fr": "Le train est arrivé aujourd'hui avec une demi-heure de retard à cause de la neige.",
    "ko": "오늘 아침에는 눈이 많이 내려서 기차가 삼십 분이나 늦게 도착했습니다.",
    "pl": "Pociąg przyjechał dzisiaj pół godziny później z powodu dużych opadów śniegu.",
    "ru": "Сегодня утром поезд опоздал на полчаса, потому что всю ночь шёл сильный снег.",
    "vi": "Sáng nay tàu đến muộn nửa tiếng vì tuyết rơi rất nhiều trong đêm.",
}


def word_ngrams(text):
    for word in regex.findall(r"\p{L}(?:'*\p{L})*", text):
        data = word.encode()
        pieces = [data[at : at + 4] for at in range(0, len(data) - 4, 3)] + [data[-4:] + b" "]
        pieces[0] = b" " + pieces[0]
        yield from (int.from_bytes(piece, "big") for piece in pieces if len(data) > 1)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("abé'я中 1.\u0301\0", max_size=30), max_size=4))
def test_words_are_cut_into_the_stated_ngrams(texts):
    ngrams, offsets = _word_ngrams(*view_strings(pa.array(texts, pa.string())), character_table())
    found = [ngrams[offsets[row] : offsets[row + 1]].tolist() for row in range(len(texts))]
    assert found == [list(word_ngrams(text)) for text in texts]


@pytest.mark.parametrize("case", [str, str.upper])
def test_a_sentence_is_identified_in_either_case(case):
    guesses = guess_languages([case(sentence) for sentence in SENTENCES.values()])
    assert guesses.codes.tolist() == list(SENTENCES)
    assert guesses.reliable.all()


def test_formulas_and_tables_get_no_reliable_guess():
    guesses = guess_languages(
        [r"\frac{du}{dv} = u v + " * 20, "| W1 | 2-8 | L7 |\n" * 20, "", "42"]
    )
    assert not guesses.reliable.any()
    assert guesses.known.tolist()[1:] == [False] * 3


def test_an_unlisted_language_in_another_script_is_not_kept_as_unknown(clean):
    macedonian = (
        "Возот денес задоцни половина час, бидејќи цела ноќ паѓаше снег, а патот е затворен."
    )
    assert "language" in clean(macedonian).failed

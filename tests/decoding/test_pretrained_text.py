"""A text in the letters of a model that has no text rules of its own."""

import string

import numpy as np
import pytest

from asrkit.decoding.alignment.text_alignment import align_text, spell_text
from asrkit.decoding.ctc_decoder import TokenTable
from asrkit.decoding.timed.formats import srt_lines
from asrkit.lang.grammars.spoken_forms import spoken_words


def tokenizer_of(letters):
    return TokenTable(["<pad>", "<unk>", "|", *sorted(set(letters))], separator="|").tokenizer()


@pytest.mark.parametrize(
    ("letters", "text", "spelt"),
    [
        ("abcçdefgğhıijklmnoöprsştuüvyz", "Irmak İzmir için ışık", "ırmak izmir için ışık"),
        ("ABCÇDEFGĞHIİJKLMNOÖPRSŞTUÜVYZ", "Irmak için", "IRMAK İÇİN"),
        (string.ascii_uppercase + "ÄÖÜß", "Die Straße", "DIE STRASSE"),
        (string.ascii_lowercase + "AI", "Oh I See", "oh i see"),
        (string.ascii_letters, "Oh I See", "Oh I See"),
        (string.ascii_lowercase + "ı" + "".join(map(chr, range(0x430, 0x460))), "It", "it"),
        (string.ascii_uppercase, "W.O.O.D. isn't Node.js", "W O O D ISNT NODE JS"),
        (string.ascii_uppercase + ".'", "isn't Node.js", "ISN'T NODE.JS"),
    ],
)
def test_a_text_is_spelt_in_the_models_letters(letters, text, spelt):
    words = spell_text(text, tokenizer_of(letters), "a.wav")
    assert ["".join(part.spellings[0][1:]) for word in words for part in word.parts] == spelt.split()


def test_a_phrase_is_spelt_without_its_dot():
    (word,) = spoken_words("Node.js", tokenizer_of(string.ascii_uppercase), "phrases.txt:1", "")
    assert tuple("▁NODEJS") in word.spellings


def test_each_unspaced_character_is_timed_though_the_model_parts_none():
    text = "今天早上我们坐火车去海边，看见很多人在钓鱼。下午开始下雨，大家只好回到旅馆里喝茶聊天。"
    text += "晚上雨停了，孩子们又跑出去看星星。"
    said = list(filter(str.isalpha, text))
    tokenizer = tokenizer_of(said)
    x = np.full((2 * len(said), len(tokenizer.tokens)), -9, np.float32)
    x[1::2, 0] = 0
    x[np.arange(0, len(x), 2), [tokenizer.ids[character] for character in said]] = 0
    words = align_text(x, spell_text(text, tokenizer, "a.wav"), tokenizer, 0.1, "a.wav").words
    assert [word.start for word in words] == pytest.approx(0.2 * np.arange(len(said)))
    assert min(word.confidence for word in words) > 0.99
    lines = [line for line in srt_lines(words) if line[:1].isalpha()]
    assert "".join(lines) == text and max(map(len, lines)) <= 21

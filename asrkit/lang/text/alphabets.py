"""The letters of the 25 European languages that the multilingual Parakeet knows, by ISO 639-1 code."""

from __future__ import annotations

from string import ascii_lowercase

_ADDED_TO_LATIN = {
    "cs": "áčďéěíňóřšťúůýž",
    "da": "åæéø",
    "de": "äéöüß",
    "en": "",
    "es": "áéíñóúü",
    "et": "äõöüšž",
    "fi": "äåöšž",
    "fr": "àâæçèéêëîïôœùûüÿ",
    "hr": "čćđšž",
    "hu": "áéíóöőúüű",
    "it": "àèéìòóù",
    "lt": "ąčėęįšūųž",
    "lv": "āčēģīķļņšūž",
    "mt": "àċèġħìòùż",
    "nl": "áèéëíïóöúü",
    "pl": "ąćęłńóśźż",
    "pt": "àáâãçéêíóôõú",
    "ro": "ăâîșțşţ",
    "sk": "áäčďéíĺľňóôŕšťúýž",
    "sl": "čšž",
    "sv": "åäéö",
}
ALPHABETS = {code: ascii_lowercase + added for code, added in _ADDED_TO_LATIN.items()} | {
    "bg": "абвгдежзийклмнопрстуфхцчшщъьюяѝ",
    "el": "αβγδεζηθικλμνξοπρσςτυφχψωάέήίόύώϊϋΐΰ",
    "ru": "абвгдеёжзийклмнопрстуфхцчшщъыьэюя",
    "uk": "абвгґдеєжзиіїйклмнопрстуфхцчшщьюя",
}
"""In lower case."""

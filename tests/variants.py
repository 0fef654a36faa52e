"""The same text as people and their editors save it."""

import gzip
import unicodedata

import pytest

SAVED_AS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "non-breaking spaces": lambda text: text.replace(" ", "\N{NO-BREAK SPACE} ").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}
every_way_of_saving = pytest.mark.parametrize("saved", SAVED_AS.values(), ids=SAVED_AS)


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path

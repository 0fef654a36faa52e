"""Finding the file that a table or a manifest means."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from asrkit.data.audio.stream import AUDIO_ENDINGS

ENDINGS = (*AUDIO_ENDINGS, ".m4a", ".mp4", ".webm", ".aac", ".wma", ".mkv", ".caf", ".w64")
"""The last ones need ffmpeg."""
_USUAL_FOLDERS = ("", "clips", "wavs", "wav", "audio")
_PARENTS = 3
_ABSOLUTE = re.compile(r"([A-Za-z]:)?/")


def _spellings(written: str) -> list[str]:
    forms = [written, written.replace("\\", "/")]
    forms += [" ".join(form.split()) for form in forms]
    return list(dict.fromkeys([*forms, *(unicodedata.normalize("NFD", form) for form in forms)]))


class PathFinder:
    """A relative path starts at the listing's folder, at a usual folder in it, or at one of its parents.

    An absolute one whose folder does not exist is from another machine, and its last parts are sought there.
    """

    def __init__(self, listing: Path) -> None:
        folder = listing.absolute().parent
        bases = [*(folder / name for name in _USUAL_FOLDERS), *folder.parents[:_PARENTS]]
        self._bases = [str(base) for base in bases if base.is_dir()]
        self._usual = self._bases[0]

    def _candidates(self, written: str) -> Iterator[tuple[str, str]]:
        for form in map(os.path.expanduser, _spellings(written)):
            tails = [form]
            if _ABSOLUTE.match(form) and not os.path.isdir(os.path.dirname(form)):
                parts = form.split("/")
                tails += ["/".join(parts[at:]) for at in range(1, len(parts))]
            endings = [""] if form.lower().endswith(ENDINGS) else ["", *ENDINGS]
            for tail in tails:
                for base in (self._usual, *self._bases):
                    yield from ((base, os.path.join(base, tail) + ending) for ending in endings)

    def find(self, written: str) -> str | None:
        for base, path in self._candidates(written.strip()):
            if os.path.isfile(path):
                self._usual = base
                return os.path.normpath(path)
        return None

    def __call__(self, written: str) -> str:
        """Return the file, or else where it should be."""
        return self.find(written) or os.path.join(self._usual, written.strip().replace("\\", "/"))

"""Finding the file that a table or a manifest means."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from asrkit.corpus.importers.clips import split_named
from asrkit.corpus.importers.files import ENDINGS, has_audio_ending, stem_of
from asrkit.corpus.importers.job import ImportJob

_USUAL_FOLDERS = ("", "clips", "wavs", "wav", "audio")
_PARENTS = 3
_ABSOLUTE = re.compile(r"([A-Za-z]:)?/")
_PLACEHOLDER = re.compile(r"^(\$?\{\w+\}|\$\w+)[/\\]")
"""Such as SpeechBrain's {data_root}/."""


def _spellings(written: str) -> list[str]:
    """Return the path as it is written, and as it was before Windows, an editor or macOS changed it."""
    forms = [written, written.replace("\\", "/")]
    forms += [" ".join(form.split()) for form in forms]
    forms += [unicodedata.normalize("NFD", form) for form in forms]
    return list(dict.fromkeys(forms))


class PathFinder:
    """A relative path starts at the listing's folder, at a usual folder in it, or at one of its parents.

    An absolute one whose folder does not exist is from another machine, and its last parts are sought there.
    """

    def __init__(self, listing: Path) -> None:
        folder = listing.absolute().parent
        bases = [folder / name for name in _USUAL_FOLDERS]
        bases += folder.parents[:_PARENTS]
        self._bases = [str(base) for base in bases if base.is_dir()]
        self._last_base = self._bases[0]

    def _candidates(self, written: str) -> Iterator[tuple[str, str]]:
        """Yield each path to try, with its base."""
        for spelling in _spellings(_PLACEHOLDER.sub("", written)):
            form = os.path.expanduser(spelling) if "\0" not in spelling else spelling
            tails = [form]
            if _ABSOLUTE.match(form) and not os.path.isdir(os.path.dirname(form)):
                parts = form.split("/")
                tails += ["/".join(parts[first:]) for first in range(1, len(parts))]
            endings = [""] if has_audio_ending(form) else ["", *ENDINGS]
            for tail in tails:
                for base in (self._last_base, *self._bases):
                    for ending in endings:
                        yield base, os.path.join(base, tail) + ending

    def find(self, written: str) -> str | None:
        for base, path in self._candidates(written.strip()):
            if os.path.isfile(path):
                self._last_base = base
                return os.path.normpath(path)
        return None

    def locate(self, written: str) -> str:
        """Return the file, or else where it should be."""
        return self.find(written) or self.expected(written)

    def expected(self, written: str) -> str:
        return os.path.join(self._last_base, written.strip().replace("\\", "/"))


class AudioFinder:
    """Finds a listing's audio by its path or, where the listing gives only names, anywhere in the corpus."""

    def __init__(self, listing: Path, job: ImportJob) -> None:
        self._paths = PathFinder(listing)
        self._job = job
        self._folder = os.path.dirname(os.path.abspath(listing))
        self._split = split_named(listing.name) or job.split_of_folder(str(listing))
        self.by_name = False

    def adapt_to(self, sample: Sequence[str]) -> None:
        """Choose between paths and names once for the listing.

        A file that is missing from a listing of paths is then never replaced by its namesake in another folder.
        """
        by_path = sum(self._paths.find(written) is not None for written in sample)
        if 2 * by_path < len(sample):
            by_name = sum(bool(self._namesakes(written)) for written in sample)
            self.by_name = by_name > by_path

    def exists(self, written: str) -> bool:
        """Return whether `written` is the path or the name of an audio file that is there."""
        if has_audio_ending(written) or "/" in written:
            path = self._paths.find(written)
            if path is not None:
                return has_audio_ending(path)
        return bool(self._namesakes(written))

    def locate(self, written: str) -> str:
        """Return the file, or else where it should be. Raise ValueError if several files have the name."""
        if not self.by_name:
            return self._paths.locate(written)
        paths = self._namesakes(written)
        if not paths:
            return self._paths.expected(written)
        if len({os.path.dirname(path) for path in paths}) > 1:
            raise ValueError(f'"{written}" could be {paths[0]} or {paths[-1]}. Write its folder too.')
        return min(paths, key=_ending_rank)

    def _namesakes(self, written: str) -> list[str]:
        """Return the files whose paths end as `written` does, and which lie nearest to the listing."""
        tail = "/" + _PLACEHOLDER.sub("", written.strip()).replace("\\", "/").removeprefix("./")
        name = tail.rpartition("/")[2]
        with_ending = has_audio_ending(name)
        index = self._job.audio_index
        paths = []
        for path in index.with_stem(stem_of(name) if with_ending else name):
            compared = unicodedata.normalize("NFC", path) if with_ending else stem_of(path)
            if compared.endswith(tail):
                paths.append(path)

        if index.has_audio_under(self._folder):
            paths = [path for path in paths if path.startswith(os.path.join(self._folder, ""))]
        if self._split and self._split in index.splits:
            paths = [path for path in paths if self._job.split_of_folder(path) in (self._split, "")]
        nearness = {path: len(os.path.commonpath([path, self._folder])) for path in paths}
        nearest = max(nearness.values(), default=0)
        return [path for path in paths if nearness[path] == nearest]


def _ending_rank(path: str) -> int:
    return ENDINGS.index(os.path.splitext(path)[1].lower())

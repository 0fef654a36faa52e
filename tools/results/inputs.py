"""The text, lexicon, rooms and music that the results need. prepare.sh downloads the speech."""

from __future__ import annotations

import re
import shutil
import unicodedata
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from asrkit.core.atomic import atomic_path, write_lines
from local.download import fetch, fetch_archive

_NOVELS_COMMIT = "b94dc51e0ffcfce4e902d65b56492cf0eaaaf332"
NOVELS = f"https://github.com/computationalstylistics/100_english_novels/archive/{_NOVELS_COMMIT}.tar.gz"
CMUDICT = "https://raw.githubusercontent.com/cmusphinx/cmudict/74790861f652b15e4ac49015a90074ad62a27690/cmudict.dict"
VOCABULARY = "https://www.openslr.org/resources/11/librispeech-vocab.txt"
ROOMS = "https://www.openslr.org/resources/28/rirs_noises.zip"
_LIBROSA = "https://librosa.org/data/audio"
MUSIC = (
    f"{_LIBROSA}/Kevin_MacLeod_-_Vibe_Ace.ogg",
    f"{_LIBROSA}/Kevin_MacLeod_-_P_I_Tchaikovsky_Dance_of_the_Sugar_Plum_Fairy.ogg",
    f"{_LIBROSA}/Hungarian_Dance_number_5_-_Allegro_in_F_sharp_minor_(string_orchestra).ogg",
)
CHECKSUMS = {
    NOVELS: None,  # GitHub packs a commit anew for each download
    CMUDICT: "81917843c7f44ce2b094ac63873c2c7a4cf802040792c455ba3ca406891c3d22",
    VOCABULARY: "3014e72dffff09cb1a9657f31cfe2e04c1301610a6127a807d1d708b986b5474",
    ROOMS: "e6f48e257286e05de56413b4779d8ffb",
    MUSIC[0]: "6c23aed3dd5aa57f2b1652ecab68d15d9b82ad257f54e639eb2880ca09bc118a",
    MUSIC[1]: "b5c1a3e26310e6618d3c124f458654cd235650fcb9db7d711302644566600484",
    MUSIC[2]: "919b48aa4cc66a0357d2cd5728664c5ab8f15c4b3469460df4b59470d35d3e49",
}
_TITLES = {"MR": "MISTER", "MRS": "MISSUS", "DR": "DOCTOR", "ST": "SAINT"}
"""LibriSpeech's transcripts spell these out."""
_TITLE = re.compile(rf"\b({'|'.join(_TITLES)})\b\.?")
_SENTENCE_END = re.compile(r"[.!?]|\n\s*\n")
_WORD = re.compile(r"[A-Z]+(?:'[A-Z]+)*")


def split_sentences(novel: str) -> Iterator[str]:
    """Yield the sentences of two words or more, in capitals and without accents or punctuation."""
    text = unicodedata.normalize("NFKD", novel.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")).upper()
    text = re.sub("[\u0300-\u036f]", "", text)
    for sentence in _SENTENCE_END.split(_TITLE.sub(lambda title: _TITLES[title[1]], text)):
        if len(words := _WORD.findall(sentence)) > 1:
            yield " ".join(words)


@dataclass(frozen=True)
class Inputs:
    """A folder of inputs. Each method downloads its input, unless the folder has it."""

    folder: Path
    mirror: str | None = None
    """A site that has every download under its publisher's path."""

    def _address(self, url: str) -> str:
        return self.mirror.rstrip("/") + urllib.parse.urlsplit(url).path if self.mirror else url

    def _fetch(self, url: str, folder: Path) -> None:
        if not (folder / url.rsplit("/", 1)[1]).exists():
            fetch(self._address(url), CHECKSUMS[url], folder)

    def _unpack(self, url: str, inside: str) -> Path:
        """Return the folder `inside` of an archive, unpacked."""
        downloads, name = self.folder / "archives", Path(inside).name
        fetch_archive(self._address(url), CHECKSUMS[url], downloads, name, inside)
        return downloads / name

    def fetch_language(self) -> None:
        """Make cmudict.dict, librispeech-vocab.txt and novels.txt."""
        self._fetch(CMUDICT, self.folder)
        self._fetch(VOCABULARY, self.folder)
        if not (self.folder / "novels.txt").exists():
            files = sorted(self._unpack(NOVELS, f"100_english_novels-{_NOVELS_COMMIT}/corpus").glob("*.txt"))
            novels = (path.read_text(encoding="utf-8", errors="replace") for path in files)
            write_lines(
                self.folder / "novels.txt", (line for novel in novels for line in split_sentences(novel))
            )

    def fetch_scenes(self) -> None:
        """Make music/ and rooms/. The rooms are the recorded ones of the REVERB challenge."""
        if not (self.folder / "music").exists():
            for url in MUSIC:
                self._fetch(url, self.folder / "archives" / "music")
            (self.folder / "archives" / "music").rename(self.folder / "music")
        if not (self.folder / "rooms").exists():
            recorded = self._unpack(ROOMS, "RIRS_NOISES/real_rirs_isotropic_noises")
            with atomic_path(self.folder / "rooms") as rooms:
                rooms.mkdir()
                for path in recorded.glob("RVB2014_type1_rir_*.wav"):
                    shutil.copy(path, rooms)

"""The formats of corpus that asrkit reads, and those that it refuses by name.

To add a format, write its reader here and list it in `FORMATS`. A format with one utterance a line needs only
`line_format`. Splits, subsets, the summary and all checks then apply to it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from asrkit.corpus.importers.clips import LOUDEST, Audio, Clip, custom_json, parse_seconds
from asrkit.corpus.importers.columns import SAMPLE_ROWS, Table, TableRow
from asrkit.corpus.importers.context import ImportContext, NotAManifestError
from asrkit.corpus.importers.files import has_audio_ending, nonblank_lines, readable_lines, stem_of, walk
from asrkit.corpus.importers.kaldi import read_kaldi
from asrkit.corpus.importers.lhotse_manifests import read_cuts, read_supervisions
from asrkit.corpus.importers.parquet import read_parquet
from asrkit.corpus.importers.table_files import JSON_NAMES, read_delimited, read_workbook
from asrkit.corpus.importers.tables import read_table
from asrkit.corpus.importers.tars import COMPRESSED_TAR, read_json, read_webdataset
from asrkit.lang.text.nist import NOT_SCORED, split_stm_line, split_trn_line

_STM_CHANNELS = {"A": 0, "B": 1, "2": 1}
"""Channel 1 is the first only in a file that also has a channel 2. Mono recordings say 1 too."""
_STM_CLITIC = re.compile(r"(?<=\w) (?='(?:s|t|d|m|re|ve|ll)\b)", re.I)
"""TED-LIUM writes "it 's"."""
_STM_OPTIONAL_WORD = re.compile(r"\((\S+)\)")
"""A word in brackets is said, though scoring lets a recogniser leave it out."""


class CorpusFormat(NamedTuple):
    name: str
    file_names: str
    """A regular expression for the names of its manifests, in lower case."""
    read: Callable[[Path, ImportContext], Iterator[Clip]]
    """Called for each such file. It raises `NotAManifestError` at once if the content is not in this format.
    The clips must be lazy: they are taken only if the file is chosen."""
    reads_folder: bool = False
    """`read` gets the file's folder, and no other manifest is searched for in or below that."""
    at_any_depth: bool = False
    """There is a manifest for each chapter or recording, so it is searched for in all folders."""

    def matches(self, name: str) -> bool:
        return re.fullmatch(self.file_names, name.lower()) is not None


def line_format(
    name: str, file_names: str, line: str | Callable[[str], dict[str, str] | None], at_any_depth: bool = False
) -> CorpusFormat:
    """Return the format of a table without a header. A file is in it if most of its first lines are.

    `line` is a regular expression whose groups are named like columns, or a function that returns those cells.
    """

    def parse(text: str) -> dict[str, str] | None:
        if callable(line):
            return line(text)
        match = re.fullmatch(line, text.strip())
        return match.groupdict("") if match else None

    def read(path: Path, context: ImportContext) -> Iterator[Clip]:
        def rows() -> Iterator[TableRow]:
            for number, text, fault in nonblank_lines(path):
                cells = parse(text)
                cause = "" if cells else fault or f"it does not have the form of a line of {name}."
                yield TableRow(f"{path}:{number}", cells or {}, cause)

        faults = [bool(row.fault) for row in itertools.islice(rows(), SAMPLE_ROWS)]
        if 2 * sum(faults) >= len(faults):
            raise NotAManifestError(f"{path}: its lines are not those of {name}.")
        return read_table(Table(path, name, rows), context)

    return CorpusFormat(name, rf"({file_names})(\.gz)?", read, at_any_depth=at_any_depth)


def _parse_trn(line: str) -> dict[str, str] | None:
    parts = split_trn_line(line)
    return {"file": parts[0], "text": parts[1]} if parts else None


def _read_stm(path: Path, context: ImportContext) -> Iterator[Clip]:
    """NIST's STM, as in TED-LIUM and Switchboard: RECORDING CHANNEL SPEAKER START END <LABELS> WORD ..."""
    details = {
        "audio": "each line's first field, searched for by that name",
        "speaker": "the third field",
        "times": "the fourth and fifth fields, in seconds",
        "text": "the rest, without labels, <sil> and the numbers of pronunciations",
    }
    context.summary.begin(path, "NIST's STM", details)
    lines = [each for each in readable_lines(path, context.report) if not each[1].lstrip().startswith(";;")]
    heads = [line.split()[:2] for _, line in lines]
    channels = _STM_CHANNELS | ({"1": 0} if any(head[1:] == ["2"] for head in heads) else {})
    finder = context.audio_finder(path)
    finder.choose_lookup(list(dict.fromkeys(head[0] for head in heads))[:SAMPLE_ROWS])
    for place, line in lines:
        if NOT_SCORED in line.lower():
            context.summary.skip(place, "the segment is marked as not to be scored")
            continue
        try:
            recording, channel, speaker, start, end, labels, text = split_stm_line(line)
            yield Clip(
                audio=Audio(finder.locate(recording)),
                text=_STM_CLITIC.sub("", _STM_OPTIONAL_WORD.sub(r"\1", text)),
                place=place,
                speaker=speaker,
                start=parse_seconds(start),
                end=parse_seconds(end),
                channel=channels.get(channel.upper(), LOUDEST),
                custom=custom_json({"labels": labels}),
            )
        except ValueError as error:
            context.report("unreadable line", place, str(error))


def _read_speech_commands(root: Path, context: ImportContext) -> Iterator[Clip]:
    """Google's Speech Commands: a folder for each word, and two lists of the files that are held out."""
    lists = {"tuning": root / "validation_list.txt", "test": root / "testing_list.txt"}
    if not all(map(Path.is_file, lists.values())):
        raise NotAManifestError(f"{root}: it lacks Speech Commands' two lists.")

    def clips() -> Iterator[Clip]:
        details = {"text": "the name of each file's folder", "speaker": "the file's name, up to _nohash_"}
        context.summary.begin(root, "Speech Commands", details)
        splits: dict[str, str] = {}
        for split, path in lists.items():
            splits |= {
                line.strip().replace("\\", "/"): split for _, line in readable_lines(path, context.report)
            }
        for folder, _, names in walk(root):
            word = folder.name
            if folder.parent != root or word.startswith("_"):  # such as _background_noise_
                continue
            for name in filter(has_audio_ending, names):
                speaker, marker, _ = name.partition("_nohash_")
                yield Clip(
                    audio=Audio(str((folder / name).absolute())),
                    text=word,
                    place=str(folder / name),
                    id=f"{word}-{stem_of(name)}",
                    speaker=speaker if marker else "",
                    split=splits.get(f"{word}/{name}", "train"),
                )

    return clips()


TABLE = CorpusFormat(
    "a table", r".*\.(csv|tsv|psv|txt|trn|transcription|data|list|lst)(\.gz)?|text", read_delimited
)
FORMATS = [
    CorpusFormat("a Kaldi directory", r"wav\.scp", read_kaldi, reads_folder=True),
    CorpusFormat("lhotse's cuts", JSON_NAMES, read_cuts),
    CorpusFormat("lhotse's supervisions", JSON_NAMES, read_supervisions),
    CorpusFormat("Speech Commands", r"testing_list\.txt", _read_speech_commands, reads_folder=True),
    line_format(
        "LibriSpeech",
        r".*\.trans\.txt",
        r"(?P<file>(?P<speaker>\d+)-\d+-\d+)(?:\s+(?P<text>.*))?",
        at_any_depth=True,
    ),
    line_format(
        "LibriTTS",
        r".*\.trans\.tsv",
        r"(?P<file>(?P<speaker>\d+)_\w+)\t(?P<original_text>[^\t]*)\t(?P<normalized_text>[^\t]*)",
        at_any_depth=True,
    ),
    line_format("MLS", r"transcripts\.txt", r"(?P<file>(?P<speaker>\d+)_\d+_\d+)(?:\s+(?P<text>[^\t]*))?"),
    line_format(
        "FLEURS",
        r".*\.tsv",
        r"(?P<sentence_id>\d+)\t(?P<file>\S+\.wav)\t(?P<raw_transcription>[^\t]*)\t(?P<transcription>[^\t]*)"
        r"\t(?P<characters>[^\t]*)\t(?P<num_samples>\d+)\t(?P<gender>[A-Z]+)",
    ),
    line_format(
        "OpenSLR's utt_spk_text", r"utt_spk_text\.tsv", r"(?P<file>\S+)\t(?P<speaker>\S+)\t(?P<text>[^\t]*)"
    ),
    line_format(
        "OpenSLR's line index",
        r"line_index.*\.[ct]sv",
        r"(?:(?P<prompt_id>\w+),\s*)?(?P<file>(?P<speaker>[a-z]+_\d+)_\d+)(?:,\s*|\t+)(?P<text>[^\t]*)",
    ),
    line_format("Festvox's prompts", r".*\.data", r'\(\s*(?P<file>\S+)\s+"(?P<text>.*)"\s*\)'),
    line_format("NIST's trn", r".*\.(trn|transcription)", _parse_trn),
    TABLE,
    CorpusFormat("JSON", JSON_NAMES, read_json),
    CorpusFormat("Parquet", r".*\.(parquet|pq|arrow|feather)", read_parquet),
    CorpusFormat("a spreadsheet", r".*\.xls[xm]", read_workbook),
    CorpusFormat("NIST's STM", r".*\.stm(\.gz)?", _read_stm, at_any_depth=True),
    CorpusFormat("a WebDataset shard", r".*\.tar", read_webdataset),
]
"""A file gets the first format that takes it. A corpus that is there in several formats is read in the first."""

NEVER_READ = {
    r"invalidated\.tsv": "Common Voice's listeners rejected these",
    r"other\.tsv": "Common Voice has not validated these",
    r"reported\.tsv": "it lists Common Voice's faulty sentences",
    r".*\.book\.tsv": "it lists the sentences of LibriTTS's books",
    "speaker-adaptation": "TED-LIUM divides the same talks in another way there",
}
"""Files and folders of published corpora that are not searched for manifests."""

_AS_TEXTGRID = "Export it as a TextGrid."
_AS_SRT = "Convert it to SRT."
_AS_TABLE = "Save it as CSV or XLSX."
_UNSUPPORTED = {
    (".xls", ".xlsb"): f"Excel's binary format is not read. {_AS_TABLE}",
    (".ods", ".fods"): f"OpenDocument spreadsheets are not read. {_AS_TABLE}",
    (".numbers",): f"Apple Numbers' format is not read. {_AS_TABLE}",
    (".doc", ".docx", ".odt", ".rtf", ".pdf"): "documents are not read. Save a transcript as plain text.",
    (".eaf",): f"ELAN's format is not read. {_AS_TEXTGRID}",
    (".cha",): f"CHAT transcripts are not read. {_AS_TEXTGRID}",
    (".trs",): "Transcriber's format is not read. Export it as STM.",
    (".exb", ".flk"): f"EXMARaLDA's and FOLKER's formats are not read. {_AS_TEXTGRID}",
    (".ctm",): "CTM files hold single words, and are not read. Give utterances, as in an STM file.",
    (".mlf",): "HTK's master label files are not read. Give a .lab file for each recording.",
    (".sbv", ".sub", ".scc", ".stl", ".lrc", ".smi", ".sami"): f"these subtitles are not read. {_AS_SRT}",
    (".ark",): "a Kaldi archive is read only through its wav.scp, beside a file called text.",
    ("feats.scp",): "Kaldi's features are not read. Give a directory with a wav.scp.",
    (".tfrecord", ".tfrecords"): "TFRecord files are not read. Write the audio to files, with a table.",
    (".h5", ".hdf5", ".npz", ".mat"): "files of arrays are not read. Write the audio to files, with a table.",
    (".pkl", ".pickle"): f"pickles are never opened, since they can run code. {_AS_TABLE}",
    (".db", ".sqlite", ".sqlite3"): f"databases are not read. {_AS_TABLE}",
    (".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst"): COMPRESSED_TAR,
    (".zip", ".7z", ".rar"): "of archives, only plain tar files are read. Unpack it.",
}


def why_unsupported(name: str) -> str:
    """Return the cause and the way out if a file of this name is in a format that is not read, or else ""."""
    return next((cause for endings, cause in _UNSUPPORTED.items() if name.lower().endswith(endings)), "")

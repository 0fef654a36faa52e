"""Formats that are recognised and not read, each with its way out."""

from __future__ import annotations

_AS_TEXTGRID = "Export it as a TextGrid."
_AS_SRT = "Convert it to SRT."
_AS_TABLE = "Save it as CSV or XLSX."
COMPRESSED_TAR = (
    "a compressed tar file is not read, since one utterance cannot be reached without decompressing all before it. "
    "Decompress it to a .tar, or unpack it."
)
_UNREAD = {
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


def why_unread(name: str) -> str:
    """Return the cause and the way out if a file of this name is in a format that is not read, or else ""."""
    lower = name.lower()
    for endings, cause in _UNREAD.items():
        if lower.endswith(endings):
            return cause
    return ""

"""One corpus written out in every form that asrkit imports."""

import csv
import io
import json
import tarfile
from typing import NamedTuple

import numpy as np
import soundfile

GAP = 0.5


class Said(NamedTuple):
    id: str
    speaker: str
    text: str
    samples: np.ndarray
    rate: int = 16000

    @property
    def duration(self):
        return len(self.samples) / self.rate


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def _audio(path, each):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, each.samples, each.rate)
    return path


def _joined(folder, corpus):
    """Yield one recording a speaker, and its utterances with their times."""
    for speaker in dict.fromkeys(each.speaker for each in corpus):
        own, parts, timed = [each for each in corpus if each.speaker == speaker], [], []
        for each in own:
            parts += [np.zeros(int(GAP * each.rate) - sum(map(len, parts)) % (each.rate // 1000))]
            start = sum(map(len, parts)) / each.rate
            timed.append((each, start, start + each.duration))
            parts += [each.samples]
        yield _audio(folder / f"{speaker}.flac", own[0]._replace(samples=np.concatenate(parts))), timed


def sidecars(folder, corpus, ending=".txt"):
    for each in corpus:
        _write(_audio(folder / each.speaker / f"{each.id}.wav", each).with_suffix(ending), each.text + "\n")
    return folder


def lab_files(folder, corpus):
    return sidecars(folder, corpus, ".lab")


def parallel_folders(folder, corpus):
    for each in corpus:
        _audio(folder / "wav48" / each.speaker / f"{each.id}.wav", each)
        _write(folder / "txt" / each.speaker / f"{each.id}.txt", each.text)
    return folder


def common_voice(folder, corpus):
    rows = [f"{e.speaker}\t{_audio(folder / 'clips' / f'{e.id}.wav', e).name}\t{e.text}\t2\n" for e in corpus]
    for name in ("validated", "invalidated"):
        _write(folder / f"{name}.tsv", "client_id\tpath\tsentence\tup_votes\n" + "".join(rows))
    return folder


def ljspeech(folder, corpus):
    rows = [f"{_audio(folder / 'wavs' / f'{e.id}.wav', e).stem}|1st|{e.text}\n" for e in corpus]
    return _write(folder / "metadata.csv", "".join(rows)).parent


def hugging_face(folder, corpus):
    rows = [
        (_audio(folder / "my audio" / f"{e.id}.wav", e).relative_to(folder), e.text, e.speaker)
        for e in corpus
    ]
    with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, lineterminator="\n").writerows([("file_name", "transcription", "speaker"), *rows])
    return folder


def nemo(folder, corpus):
    rows = [
        {
            "audio_filepath": str(_audio(folder / f"{e.id}.wav", e)),
            "duration": round(e.duration, 1),
            "text": e.text,
        }
        for e in corpus
    ]
    return _write(
        folder / "manifest.json", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    )


def kaldi(folder, corpus):
    recordings = list(_joined(folder / "audio", corpus))
    timed = [(path.stem, *each) for path, own in recordings for each in own]
    data = folder / "data" / "all"
    _write(data / "wav.scp", "".join(f"{path.stem} audio/{path.name}\n" for path, _ in recordings))
    _write(data / "segments", "".join(f"{e.id} {key} {start} {end}\n" for key, e, start, end in timed))
    _write(data / "utt2spk", "".join(f"{e.id} {e.speaker}\n" for e in corpus))
    return _write(data / "text", "".join(f"{e.id} {e.text}\n" for e in corpus)).parent


def _lhotse_sets(folder, corpus):
    from lhotse import Recording, RecordingSet, SupervisionSegment, SupervisionSet

    joined = list(_joined(folder / "audio", corpus))
    return RecordingSet.from_recordings(
        Recording.from_file(path) for path, _ in joined
    ), SupervisionSet.from_segments(
        SupervisionSegment(e.id, path.stem, start, e.duration, text=e.text, speaker=e.speaker)
        for path, timed in joined
        for e, start, _ in timed
    )


def lhotse_manifests(folder, corpus):
    for name, manifest in zip(("recordings", "supervisions"), _lhotse_sets(folder, corpus)):
        manifest.to_file(folder / f"{name}.jsonl.gz")
    return folder


def cut_set(folder, corpus):
    from lhotse import CutSet

    return CutSet.from_manifests(*_lhotse_sets(folder, corpus)).trim_to_supervisions(keep_overlapping=False)


def lhotse_cuts(folder, corpus):
    cut_set(folder, corpus).to_file(folder / "cuts.jsonl.gz")
    return folder / "cuts.jsonl.gz"


def shar(folder, corpus):
    (folder / "shards").mkdir(parents=True)
    cut_set(folder, corpus).to_shar(
        folder / "shards", {"recording": "flac"}, shard_size=max(2, len(corpus) // 3)
    )
    return folder / "shards"


def encoded(each, form="FLAC"):
    stream = io.BytesIO()
    soundfile.write(stream, each.samples, each.rate, format=form)
    return stream.getvalue()


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as shard:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))
    return path


def webdataset(folder, corpus):
    for number in range(3):
        members = []
        for e in corpus[number::3]:
            members += [(f"{e.id}.flac", encoded(e)), (f"{e.id}.txt", e.text.encode())]
            members += [(f"{e.id}.json", json.dumps({"speaker": e.speaker}).encode())]
        write_tar(folder / f"shard-{number:06}.tar", members)
    return folder


def nemo_tarred(folder, corpus):
    """As convert_to_tarred_audio_dataset.py writes it, with the manifest once whole and once in shards."""
    manifests = []
    for number in range(3):
        named = {f"_data_{e.speaker}_{e.id}.wav": e for e in corpus[number::3]}
        write_tar(folder / f"audio_{number}.tar", [(name, encoded(e, "WAV")) for name, e in named.items()])
        rows = [
            {"audio_filepath": name, "duration": e.duration, "text": e.text, "shard_id": number}
            | {"id": e.id, "speaker": e.speaker}
            for name, e in named.items()
        ]
        manifests.append("".join(json.dumps(row) + "\n" for row in rows))
        _write(folder / "sharded_manifests" / f"manifest_{number}.json", manifests[-1])
    _write(folder / "tarred_audio_manifest.json", "".join(manifests))
    return folder


def parquet(folder, corpus, form="FLAC", **options):
    """As Hugging Face's datasets are published. `options` are pyarrow's."""
    import pyarrow.parquet

    rows = [
        {
            "audio": {"bytes": encoded(e, form), "path": f"{e.id}.{form.lower()}"},
            "text": e.text,
            "speaker": e.speaker,
        }
        for e in corpus
    ]
    folder.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "0000.parquet", **options)
    return folder


def _clock(seconds, mark):
    millis = round(1000 * seconds)
    return (
        f"{millis // 3600_000:02}:{millis // 60_000 % 60:02}:{millis // 1000 % 60:02}{mark}{millis % 1000:03}"
    )


def srt(folder, corpus):
    for path, timed in _joined(folder, corpus):
        cues = (
            f"{n}\n{_clock(a, ',')} --> {_clock(b, ',')}\n<i>{e.text}</i>\n\n"
            for n, (e, a, b) in enumerate(timed, 1)
        )
        _write(path.with_suffix(".srt"), "".join(cues))
    return folder


def vtt(folder, corpus):
    for path, timed in _joined(folder, corpus):
        cues = (
            f"{e.id}\n{_clock(a, '.')} --> {_clock(b, '.')} align:start\n<v {e.speaker}>{e.text}\n\nNOTE checked\n\n"
            for e, a, b in timed
        )
        _write(path.with_suffix(".en.vtt"), "WEBVTT\n\n" + "".join(cues))
    return folder


def textgrid(folder, corpus, form="long_textgrid"):
    from praatio import textgrid as praat

    for path, timed in _joined(folder, corpus):
        grid = praat.Textgrid()
        for name in (path.stem, "phones"):
            grid.addTier(praat.IntervalTier(name, [(a, b, e.text) for e, a, b in timed], 0, timed[-1][2]))
        grid.save(str(path.with_suffix(".TextGrid")), form, includeBlankSpaces=True)
    return folder


def short_textgrid(folder, corpus):
    return textgrid(folder, corpus, "short_textgrid")


TIMED_FORMS = [srt, vtt, textgrid, short_textgrid]
"""These give no ids."""
FORMS = [
    *(sidecars, lab_files, parallel_folders, common_voice, ljspeech, hugging_face, nemo, kaldi),
    *(lhotse_manifests, lhotse_cuts, shar, *TIMED_FORMS),
]


def an4(root):
    corpus = []
    for part in ("train", "test"):
        files = (root / "etc" / f"an4_{part}.fileids").read_text().split()
        for name, line in zip(files, (root / "etc" / f"an4_{part}.transcription").read_text().splitlines()):
            path, words = root / "wav" / f"{name}.wav", [w for w in line.split()[:-1] if w[0] != "<"]
            corpus.append(
                Said(path.stem, path.parent.name, " ".join(words), *soundfile.read(path, dtype="int16"))
            )
    return [each._replace(samples=each.samples / 32768) for each in corpus]

"""A corpus in any table, with its columns shuffled and renamed, gives the same utterances or a refusal."""

import csv
import json
import random

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

from asrkit.core import AsrkitError
from tests import corpus_forms as forms

WORDS = ["the", "a", "kettle", "river", "owl", "gate", "is", "was", "locked", "on", "here", "early", "café"]
NAMES = {
    "audio": ["path", "file_name", "audio_filepath", "WAV", "Audio File", "datei"],
    "text": ["text", "sentence", "Transcription", "wrd", "satz"],
    "speaker": ["speaker", "client_id", "spk_id", "Speaker Name", "wer"],
    "start": ["start", "begin_time", "Onset", "from", "anfang"],
    "end": ["end", "end_time", "Stop", "to", "ende"],
    "gender": ["gender", "sex", "label"],
    "votes": ["up_votes", "n", "score"],
}
UNITS = {"s": 1, "ms": 1000, "samples": 8000}


def write_delimited(path, header, rows):
    delimiter = {".csv": ",", ".tsv": "\t", ".txt": "|"}[path.suffix]
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=delimiter).writerows([header, *rows] if header else rows)


def write_json_lines(path, header, rows):
    path.write_text("".join(json.dumps(dict(zip(header, row))) + "\n" for row in rows))


def write_json_array(path, header, rows):
    path.write_text(json.dumps([dict(zip(header, row)) for row in rows], indent=1))


def write_spreadsheet(path, header, rows):
    book = openpyxl.Workbook()
    for row in (header, *rows):
        book.active.append(row)
    book.save(path)


def write_parquet(path, header, rows):
    pyarrow.parquet.write_table(pyarrow.table(dict(zip(header, map(list, zip(*rows))))), path)


WRITERS = dict.fromkeys(("m.csv", "m.tsv", "m.txt"), write_delimited)
WRITERS |= {
    "m.jsonl": write_json_lines,
    "m.json": write_json_array,
    "m.xlsx": write_spreadsheet,
    "m.parquet": write_parquet,
}


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    for number in range(12):
        soundfile.write(
            folder / f"clip{number:02}.wav", np.random.default_rng(number).normal(0, 0.1, 48000), 8000
        )
    return sorted(folder.iterdir())


def random_table(draw, audio, folder):
    """Return a table's path, its utterances, and the --columns that say what it holds."""
    unit = draw.choice([None, *UNITS])
    records = []
    utterances = []
    for path in audio:
        text = " ".join(draw.choices(WORDS, k=draw.randint(2, 5)))
        start, end = (draw.randint(1, 15) / 10, draw.randint(35, 55) / 10) if unit else (0, 6)
        record = {"audio": str(path), "text": text, "speaker": draw.choice(["anna", "bob", "chen"])}
        record |= {"gender": draw.choice(["male", "female"]), "votes": draw.randint(0, 3)}
        if unit:
            record |= (
                {"start": start, "end": end}
                if unit == "s"
                else {"start": round(start * UNITS[unit]), "end": round(end * UNITS[unit])}
            )
        records.append(record)
        utterances.append((text, start, end))

    roles = [role for role in records[0] if role not in ("speaker", "gender", "votes") or draw.random() < 0.6]
    draw.shuffle(roles)
    name = draw.choice(list(WRITERS))
    suffix = f"_{unit}" if unit and draw.random() < 0.5 else ""
    header = [draw.choice(NAMES[role]) + (suffix if role in ("start", "end") else "") for role in roles]
    if WRITERS[name] is write_delimited and draw.random() < 0.3:
        header = None
    WRITERS[name](folder / name, header, [[record[role] for role in roles] for record in records])
    stated = [
        f"{role}={header[index] if header else index + 1}"
        for index, role in enumerate(roles)
        if role not in ("gender", "votes")
    ]
    return folder / name, sorted(utterances), ",".join(stated + ([f"unit={unit}"] if unit else []))


def found(inventory):
    return sorted(
        (each.text, round(each.start, 3), round(each.start + each.duration, 3))
        for each in inventory.utterances()
    )


@pytest.mark.parametrize("seed", range(80))
def test_a_table_gives_its_utterances_or_names_the_flag_that_does(seed, audio, tmp_path, checked):
    path, utterances, columns = random_table(random.Random(seed), audio, tmp_path)
    try:
        unaided = found(checked(path))
    except AsrkitError as error:
        assert "--columns" in str(error), path.read_bytes()[:300]
    else:
        assert unaided == utterances, path.read_bytes()[:300]
    assert found(checked(path, columns=columns)) == utterances


@pytest.mark.parametrize("form", forms.FORMS, ids=lambda form: form.__name__)
def test_a_random_corpus_is_the_same_in_every_other_layout(form, tmp_path, checked):
    draw = random.Random(form.__name__)
    corpus = []
    for number in range(9):
        samples = np.random.default_rng(number).normal(0, 0.1, 1600 * draw.randint(20, 30))
        text = " ".join(draw.choices(WORDS, k=draw.randint(1, 5)))
        corpus.append(forms.Said(f"s{number % 3}-{number}", f"s{number % 3}", text, samples))
    draw.shuffle(corpus)
    read = [(each.text, round(each.duration, 3)) for each in checked(form(tmp_path, corpus)).utterances()]
    assert sorted(read) == sorted((each.text, each.duration) for each in corpus)

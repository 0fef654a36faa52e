"""Reading whatever corpus a path holds: which of its listings to use, or else its audio with the text beside it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.corpus.importers.clips import Clip, split_named
from asrkit.corpus.importers.corpora.kaldi import read_kaldi
from asrkit.corpus.importers.corpora.lhotse_manifests import read_cuts, read_supervisions
from asrkit.corpus.importers.corpora.speech_commands import read_speech_commands
from asrkit.corpus.importers.corpora.stm import read_stm
from asrkit.corpus.importers.files import has_audio_ending
from asrkit.corpus.importers.folders import has_recording, read_folder, read_recording
from asrkit.corpus.importers.hints import NotAListingError
from asrkit.corpus.importers.job import ImportJob
from asrkit.corpus.importers.lines import place_and_cause
from asrkit.corpus.importers.listings import (
    Kind,
    Listing,
    Refusal,
    examine_file,
    examine_folder,
    lhotse_manifests_in,
)
from asrkit.corpus.importers.sidecars import TIMED_ENDINGS
from asrkit.corpus.importers.unread import why_unread

_READERS = {
    Kind.KALDI: read_kaldi,
    Kind.CUTS: read_cuts,
    Kind.SPEECH_COMMANDS: read_speech_commands,
    Kind.STM: read_stm,
}


def _read_listings(listings: Sequence[Listing], recordings: Sequence[Path], job: ImportJob) -> Iterator[Clip]:
    supervisions = []
    for listing in listings:
        if listing.kind == Kind.SUPERVISIONS:
            supervisions.append((listing.path, listing.split))
            continue
        if listing.reader:
            clips = listing.reader.clips(listing.split)
        else:
            clips = _READERS[listing.kind](listing.path, listing.split, job)
        subset = job.subset_of(listing.path) if listing.split else ""
        yield from (clip._replace(subset=clip.subset or subset) for clip in clips)
    if supervisions:
        yield from read_supervisions(supervisions, recordings, job)


def _keep(listings: list[Listing], kept: list[Listing], reason: str, job: ImportJob) -> list[Listing]:
    """Return `kept` and pass over the rest; or return all, if it is empty."""
    if not kept:
        return listings
    kept_sources = {listing.source for listing in kept}
    for listing in listings:
        if listing.source not in kept_sources:
            job.readings.pass_over(listing.source, reason)
    return kept


def _choose(listings: list[Listing], job: ImportJob) -> list[Listing]:
    """Return the listings that together hold the corpus once."""
    if job.hints.language:
        in_language = [listing for listing in listings if job.is_in_language_folder(listing.path)]
        if in_language:
            job.used_flags.add("--language")
        listings = _keep(listings, in_language, f"the language is not {job.hints.language}", job)
    if job.hints.columns:
        tables = [listing for listing in listings if listing.reader]
        listings = _keep(listings, tables, "--columns asks for a table", job)

    first_kind = min(listing.kind for listing in listings)
    chosen = [listing for listing in listings if listing.kind == first_kind]
    for kind in sorted({listing.kind for listing in listings}):  # train.csv may have a test.jsonl
        splits = {listing.split for listing in chosen}
        if "" not in splits:
            chosen += [each for each in listings if each.kind == kind and each.split not in ("", *splits)]
    reason = "the corpus is read in another form. To read this one, give it in place of the folder"
    chosen = _keep(listings, chosen, reason, job)

    if any(listing.split == "train" for listing in chosen):
        reason = (
            "it is named after no split, so it is taken to repeat them. To read it, put train in its name"
        )
        chosen = _keep(chosen, [listing for listing in chosen if listing.split], reason, job)
    return chosen


def _is_serious(refusal: Refusal) -> bool:
    """Return whether the file lists audio, or may do so if it could be read."""
    return not isinstance(refusal.error, NotAListingError)


def _pass_over(refusals: Sequence[Refusal], job: ImportJob) -> None:
    for refusal in refusals:
        place, cause = place_and_cause(refusal.path, refusal.error)
        if not _is_serious(refusal) and not (why_unread(refusal.path.name) or refusal.path.suffix == ".tar"):
            cause = "it does not list audio with its text"
        job.readings.pass_over(place, cause)


def _raise_for_lost_parts(refusals: Sequence[Refusal], listings: Sequence[Listing]) -> None:
    """Raise for a refused file that is plainly a part of the corpus: a split, or a namesake of one that is read."""
    names = {listing.path.name for listing in listings}
    endings = {listing.path.suffix for listing in listings}
    shards = {re.sub(r"\d", "", listing.path.name) for listing in listings if listing.kind == Kind.WEBDATASET}
    for path, error in refusals:
        is_compressed_shard = re.sub(r"\d", "", path.stem) in shards and path.stem not in names
        if is_compressed_shard:
            raise error
    for refusal in filter(_is_serious, refusals):
        path = refusal.path
        is_split = split_named(path.name) and path.suffix in endings
        is_shard = path.suffix in endings & {".parquet", ".arrow", ".tar"}
        if is_split or is_shard or path.name in names:
            raise refusal.error


def _read_sidecars(refusals: Sequence[Refusal], job: ImportJob) -> Iterator[Clip]:
    """Yield the folder's audio with its text files. If there is none, a refused file was the corpus."""
    found_any = False
    for clip in read_folder(job):
        found_any = True
        yield clip
    serious = [refusal for refusal in refusals if _is_serious(refusal)]
    if serious and not found_any:
        raise min(serious, key=lambda refusal: not split_named(refusal.path.name)).error
    _pass_over([each for each in refusals if _is_serious(each) or each.path.suffix.lower() != ".txt"], job)


def _read_whole_folder(job: ImportJob) -> Iterator[Clip]:
    found = list(examine_folder(job))
    refusals = [each for each in found if isinstance(each, Refusal)]
    all_listings = [each for each in found if isinstance(each, Listing)]
    recordings = [listing.path for listing in all_listings if listing.kind == Kind.RECORDINGS]
    listings = [listing for listing in all_listings if listing.kind != Kind.RECORDINGS]
    if not listings:
        yield from _read_sidecars(refusals, job)
        return

    chosen = _choose(listings, job)
    _raise_for_lost_parts(refusals, chosen)
    shards = set()
    names_every_file = True
    for clip in _read_listings(chosen, recordings, job):
        names_every_file &= not (clip.audio.command or clip.audio.cut)
        if clip.audio.size:
            shards.add(os.path.abspath(clip.audio.path))
        else:
            job.audio_index.mark_used(os.path.abspath(clip.audio.path))
        yield clip
    _pass_over([each for each in refusals if os.path.abspath(each.path) not in shards], job)
    if names_every_file:
        for path in job.audio_index.unused():
            job.readings.pass_over(path, "no utterance that was read has this audio")


def _read_one_file(path: Path, job: ImportJob) -> Iterator[Clip]:
    if has_audio_ending(path.name) or path.name.lower().endswith(TIMED_ENDINGS):
        return read_recording(path, job)
    if (path.parent / "wav.scp").is_file() and path.name in ("wav.scp", "text", "segments"):
        return read_kaldi(path.parent, "", job)

    found = examine_file(path, "", job)
    listings = [each for each in found if isinstance(each, Listing)]
    refusals = [each for each in found if isinstance(each, Refusal)]
    for refusal in refusals:  # each sheet of a workbook has its own
        if _is_serious(refusal):
            raise refusal.error
    if not listings and has_recording(path):
        return read_recording(path, job)
    if not listings:
        raise refusals[0].error
    _pass_over(refusals, job)
    if listings[0].kind not in (Kind.SUPERVISIONS, Kind.RECORDINGS):
        return _read_listings(_choose(listings, job), [], job)

    beside = lhotse_manifests_in(path.parent)
    recordings = [other for other, kind in beside.items() if kind == Kind.RECORDINGS]
    if listings[0].kind == Kind.RECORDINGS:
        path = path.with_name(path.name.replace("recordings", "supervisions"))
        if beside.get(path) != Kind.SUPERVISIONS:
            raise AsrkitError(
                f"{job.corpus} holds recordings, without text. Give the supervisions, or their folder."
            )
    return read_supervisions([(path, "")], recordings, job)


def read_corpus(job: ImportJob) -> Iterator[Clip]:
    """Yield the clips of a folder or of one file. Afterwards `job.readings` says how they were read."""
    job.readings.begin_corpus()
    clips = _read_whole_folder(job) if job.corpus.is_dir() else _read_one_file(job.corpus, job)
    for clip in clips:
        job.readings.count(clip)
        yield clip
    if job.hints.language and "--language" not in job.used_flags:
        cause = f"no subtitle file, folder or column of {job.corpus} has that name, so everything is read"
        job.readings.pass_over(f"--language {job.hints.language}", cause)


def require_flags_used(jobs: Sequence[ImportJob]) -> None:
    """Raise if none of the corpora that were read had a use for --columns or --tiers."""
    hints = jobs[0].hints
    used = {flag for job in jobs for flag in job.used_flags}
    corpora = " with ".join(str(job.corpus) for job in jobs)
    if (hints.columns or hints.unit) and "--columns" not in used:
        raise AsrkitError(f"{corpora} holds no table that --columns fits. Correct it, or leave it out.")
    if hints.tiers and "--tiers" not in used:
        raise AsrkitError(f"{corpora} is not read from TextGrids, so --tiers does nothing. Leave it out.")

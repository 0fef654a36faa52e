"""Resumable, checksummed downloads."""

from __future__ import annotations

import hashlib
import http.client
import logging
import ssl
import tarfile
import time
import urllib.error
import urllib.request
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.recipe import PrepareConfig
from asrkit.recipe.prepare.disk_space import Need, require_space

UNPACKED_GROWTH = 1.05
"""About how much larger an archive of compressed audio is once it is unpacked."""
_USER_AGENT = "asrkit (speech recognition recipes)"
"""Some sites refuse urllib's own."""
_BLOCK = 2**20
_WAITS = (1, 2, 4, 8, 16, 32)
"""Seconds before each new attempt, for as long as the attempts bring nothing."""
_LONGEST_WAIT = 300
"""Seconds, however long a server asks for."""
_NETWORK_ERRORS = (
    urllib.error.URLError,
    http.client.HTTPException,
    ssl.SSLError,
    ConnectionError,
    TimeoutError,
)
_OTHER_FOLDER = "choose another --download-dir"
_log = logging.getLogger("asrkit.download")


@dataclass(frozen=True)
class OpenSlrConfig(PrepareConfig):
    __doc__ = PrepareConfig.__doc__

    mirror: str = "https://www.openslr.org"
    """The OpenSLR site to download from."""


def _matches(path: Path, checksum: str | None) -> bool:
    if checksum is None:
        return True
    digest = hashlib.md5(usedforsecurity=False) if len(checksum) == 32 else hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(_BLOCK):
            digest.update(block)
    return digest.hexdigest() == checksum


def _part_of(path: Path) -> Path:
    """Return where `path` lies until all of it has come."""
    return path.with_name(f"{path.name}.part")


def bytes_downloaded(path: Path) -> int:
    """Return how much of the download `path` is there."""
    for candidate in (path, _part_of(path)):
        if candidate.is_file():
            return candidate.stat().st_size
    return 0


def _fetch_rest(url: str, part: Path, check_disk: bool, is_archive: bool) -> None:
    """Make one attempt to complete `part`."""
    have = part.stat().st_size
    headers = {"User-Agent": _USER_AGENT}
    if have:
        headers["Range"] = f"bytes={have}-"
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=60)
    except urllib.error.HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # there is no rest
            return
        raise
    with response:
        start = have if response.status == HTTPStatus.PARTIAL_CONTENT else 0  # a server may ignore the range
        total = None if response.length is None else start + response.length
        if check_disk and total is not None:
            download = Need(part.parent, total - have, part.stem)
            unpacked = Need(part.parent, round(UNPACKED_GROWTH * total) if is_archive else 0, "its content")
            require_space([download, unpacked], _OTHER_FOLDER)
        with (
            part.open("ab" if start else "wb") as stream,
            progress(None, part.stem, total, "B", initial=start, unit_scale=True) as bar,
        ):
            while block := response.read1(_BLOCK):
                bar.update(stream.write(block))
    if total is not None and part.stat().st_size < total:
        raise ConnectionError("the connection closed early")


def _may_pass(error: Exception) -> bool:
    """Return whether the same request could succeed later."""
    if isinstance(error, urllib.error.HTTPError):
        return error.code >= 500 or error.code in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return not isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)


def _wait_asked_for(error: Exception) -> int:
    """Return the seconds in the answer's Retry-After, or 0."""
    asked = error.headers.get("Retry-After", "") if isinstance(error, urllib.error.HTTPError) else ""
    return min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else 0


def _fetch_with_retries(url: str, part: Path, check_disk: bool, is_archive: bool) -> None:
    most_bytes = part.stat().st_size
    failures = 0
    while True:
        try:
            _fetch_rest(url, part, check_disk, is_archive)
            return
        except _NETWORK_ERRORS as error:
            if part.stat().st_size > most_bytes:
                most_bytes = part.stat().st_size
                failures = 0
            cause = getattr(error, "reason", None) or error
            if failures == len(_WAITS) or not _may_pass(error):
                raise AsrkitError(
                    f"cannot download {url}: {cause}. Run prepare.sh again to resume, "
                    f"try another --mirror, or fetch the file yourself into {part.parent}."
                ) from None
            wait = max(_WAITS[failures], _wait_asked_for(error))
            _log.info(f"  {cause}; trying again in {wait} s")
        except OSError as error:  # a write that fails does not say to which file
            raise OSError(error.errno, error.strerror, error.filename or str(part)) from None
        time.sleep(wait)
        failures += 1


def _fetch(url: str, checksum: str | None, path: Path, check_disk: bool, is_archive: bool) -> None:
    if path.is_file():
        if not _matches(path, checksum):
            raise AsrkitError(
                f"{path} does not have the published checksum. Delete it and run prepare.sh again."
            )
        return
    if not url.startswith(("http://", "https://")):
        raise AsrkitError(f"cannot download {url}. Give --mirror an address that starts with https://")
    _log.info(f"  downloading {url}")
    path.parent.mkdir(parents=True, exist_ok=True)
    part = _part_of(path)
    part.touch()
    _fetch_with_retries(url, part, check_disk, is_archive)
    if not _matches(part, checksum):
        part.unlink()
        raise AsrkitError(
            f"{url} did not have the published checksum, and was discarded. Try again, or another --mirror."
        )
    part.replace(path)


def fetch(url: str, checksum: str | None, folder: Path, check_disk: bool = True) -> Path:
    """Return the file at `url`, downloading into `folder` what is not yet there.

    `checksum` is MD5 or SHA-256. Only a publisher's own list of checksums comes without one.
    """
    path = folder / url.rsplit("/", 1)[1]
    _fetch(url, checksum, path, check_disk, is_archive=False)
    return path


def _archived_files(archive: Path) -> Iterator[tuple[Path, bytes]]:
    """Yield the name and content of each plain file in a tar or zip archive. Links are left out."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as files:
            for info in files.infolist():
                if not info.is_dir():
                    yield Path(info.filename), files.read(info)
        return
    with tarfile.open(archive, "r|*") as tar:
        for entry in tar:
            stream = tar.extractfile(entry) if entry.isfile() else None
            if stream:
                yield Path(entry.name), stream.read()


def _unpack(archive: Path, inside: str, target: Path, check_disk: bool) -> None:
    with atomic_path(target) as partial:
        if check_disk:
            size = round(UNPACKED_GROWTH * archive.stat().st_size)
            require_space([Need(target, size, f"the content of {archive.name}")], _OTHER_FOLDER)
        partial.mkdir()
        for name, content in progress(_archived_files(archive), f"unpacking {archive.name}", unit="files"):
            if name.is_relative_to(inside) and ".." not in name.parts:
                path = partial / name.relative_to(inside)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)


def fetch_archive(
    url: str, checksum: str, folder: Path, member: str, inside: str | None = None, check_disk: bool = True
) -> None:
    """Make `folder/member`, whole or not at all, from the archive's folder `inside`, by default `member`."""
    if (folder / member).is_dir():
        return
    archive = folder / url.rsplit("/", 1)[1]
    _fetch(url, checksum, archive, check_disk, is_archive=True)
    _unpack(archive, member if inside is None else inside, folder / member, check_disk)

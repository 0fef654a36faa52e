"""Resumable, checksummed downloads."""

from __future__ import annotations

import hashlib
import http.client
import logging
import tarfile
import time
import urllib.error
import urllib.request
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.recipe import PrepareConfig

_BLOCK = 2**20
_ATTEMPTS = 3
"""Attempts in a row that may bring nothing."""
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


def _fetch_rest(url: str, part: Path) -> None:
    have = part.stat().st_size
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # there is no rest
            return
        raise
    have *= response.status == http.HTTPStatus.PARTIAL_CONTENT  # a server may ignore the range
    total = have + response.length if response.length is not None else None
    with response, part.open("ab" if have else "wb") as stream:
        with progress(None, part.stem, total, "B", initial=have, unit_scale=True) as bar:
            while block := response.read1(_BLOCK):
                bar.update(stream.write(block))
        if total is not None and stream.tell() < total:
            raise ConnectionError("the connection closed early")


def fetch(url: str, checksum: str | None, folder: Path) -> Path:
    """Return the file at `url`, downloading into `folder` what is not yet there.

    `checksum` is MD5 or SHA-256. Only a publisher's own list of checksums comes without one.
    """
    path = folder / url.rsplit("/", 1)[1]
    if path.is_file():
        if not _matches(path, checksum):
            raise AsrkitError(
                f"{path} does not have the published checksum. Delete it and run prepare.sh again."
            )
        return path
    if not url.startswith(("http://", "https://")):
        raise AsrkitError(f"cannot download {url}. Give --mirror an address that starts with https://")
    _log.info(f"  downloading {url}")
    folder.mkdir(parents=True, exist_ok=True)
    part, failures = path.with_name(f"{path.name}.part"), 0
    part.touch()
    while True:
        before = part.stat().st_size
        try:
            _fetch_rest(url, part)
            break
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            failures = 0 if part.stat().st_size > before else failures + 1
            if failures == _ATTEMPTS:
                raise AsrkitError(
                    f"cannot download {url}: {getattr(error, 'reason', error)}. Run prepare.sh again to resume, "
                    f"try another --mirror, or fetch the file yourself into {folder}."
                ) from None
            time.sleep(failures / 2)
    if not _matches(part, checksum):
        part.unlink()
        raise AsrkitError(
            f"{url} did not have the published checksum, and was discarded. Try again, or another --mirror."
        )
    return part.replace(path)


def _archived_files(archive: Path) -> Iterator[tuple[Path, bytes]]:
    """Yield the plain files of a tar or zip archive. Links are left out."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as files:
            yield from (
                (Path(entry.filename), files.read(entry)) for entry in files.infolist() if not entry.is_dir()
            )
        return
    with tarfile.open(archive, "r|*") as tar:
        for entry in tar:
            if entry.isfile() and (stream := tar.extractfile(entry)):
                yield Path(entry.name), stream.read()


def fetch_archive(url: str, checksum: str, folder: Path, member: str, inside: str | None = None) -> None:
    """Make `folder/member`, whole or not at all, from the archive's folder `inside`, by default `member`."""
    if (folder / member).is_dir():
        return
    archive, inside = fetch(url, checksum, folder), member if inside is None else inside
    with atomic_path(folder / member) as partial:
        partial.mkdir()
        for name, content in progress(_archived_files(archive), f"unpacking {archive.name}", unit="files"):
            if name.is_relative_to(inside) and ".." not in name.parts:
                path = partial / name.relative_to(inside)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)

"""Resumable, checksummed downloads."""

from __future__ import annotations

import hashlib
import logging
import tarfile
import urllib.parse
import urllib.request
import zipfile
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import urllib3
from urllib3.exceptions import HTTPError, ProtocolError, SSLError, TimeoutError

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.recipe import PrepareConfig
from asrkit.recipe.prepare.disk_space import Need, require_space

UNPACKED_GROWTH = 1.05
"""About how much larger an archive of compressed audio is once it is unpacked."""
_USER_AGENT = "asrkit (speech recognition recipes)"
"""Some sites refuse Python's default."""
_BLOCK = 2**20
_RETRY = urllib3.Retry(
    total=None,
    connect=6,
    read=6,
    status=6,
    other=0,
    redirect=10,
    status_forcelist=[408, 429, *range(500, 600)],
    backoff_factor=1,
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
    """Return the name that the download `path` has until it is complete."""
    return path.with_name(f"{path.name}.part")


def bytes_downloaded(path: Path) -> int:
    """Return how many bytes of the download `path` are on disk."""
    for candidate in (path, _part_of(path)):
        if candidate.is_file():
            return candidate.stat().st_size
    return 0


def _connection_pool(url: str) -> urllib3.PoolManager:
    """Return a pool that uses the proxy of `https_proxy` or `http_proxy`, which urllib3 does not read itself."""
    address = urllib.parse.urlsplit(url)
    proxy = urllib.request.getproxies().get(address.scheme)
    if not proxy or urllib.request.proxy_bypass(address.netloc):
        return urllib3.PoolManager()
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = urllib.parse.unquote(urllib3.util.parse_url(proxy).auth or "")
    return urllib3.ProxyManager(proxy, proxy_headers=urllib3.make_headers(proxy_basic_auth=login or None))


def _fetch_rest(pool: urllib3.PoolManager, url: str, part: Path, check_disk: bool, is_archive: bool) -> None:
    """Request the bytes that `part` lacks, and append them. urllib3 retries until the answer begins."""
    have = part.stat().st_size
    headers = {"User-Agent": _USER_AGENT}
    if have:
        headers["Range"] = f"bytes={have}-"
    with pool.request(
        "GET",
        url,
        headers=headers,
        retries=_RETRY,
        timeout=60,
        preload_content=False,
        enforce_content_length=True,
    ) as response:
        if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # `part` is complete
            return
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise HTTPError(f"{response.status} {response.reason}")
        start = have if response.status == HTTPStatus.PARTIAL_CONTENT else 0  # a server may ignore the range
        total = None if response.length_remaining is None else start + response.length_remaining
        if check_disk and total is not None:
            download = Need(part.parent, total - have, part.stem)
            unpacked = Need(part.parent, round(UNPACKED_GROWTH * total) if is_archive else 0, "its content")
            require_space([download, unpacked], _OTHER_FOLDER)
        with (
            part.open("ab" if start else "wb") as stream,
            progress(None, part.stem, total, "B", initial=start, unit_scale=True) as bar,
        ):
            for block in response.stream(_BLOCK, decode_content=False):
                bar.update(stream.write(block))


def _fetch_resuming(url: str, part: Path, check_disk: bool, is_archive: bool) -> None:
    """Complete `part`, resuming whenever the connection breaks. Only attempts that add nothing count as retries."""
    retry = _RETRY
    most_bytes = part.stat().st_size
    with _connection_pool(url) as pool:
        while True:
            try:
                _fetch_rest(pool, url, part, check_disk, is_archive)
                return
            except (ProtocolError, SSLError, TimeoutError):
                if part.stat().st_size > most_bytes:
                    most_bytes = part.stat().st_size
                    retry = _RETRY
                retry = retry.increment("GET", url, error=ProtocolError("the connection closed early"))
                _log.info("  the connection closed early; resuming")
                retry.sleep()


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
    try:
        _fetch_resuming(url, part, check_disk, is_archive)
    except HTTPError as error:
        raise AsrkitError(
            f"cannot download {url}: {getattr(error, 'reason', error)}. Run prepare.sh again to resume, "
            f"try another --mirror, or fetch the file yourself into {path.parent}."
        ) from None
    except OSError as error:  # a failed write does not name its file
        raise OSError(error.errno, error.strerror, error.filename or str(part)) from None
    if not _matches(part, checksum):
        part.unlink()
        raise AsrkitError(
            f"{url} did not have the published checksum, and was discarded. Try again, or another --mirror."
        )
    part.replace(path)


def fetch(url: str, checksum: str | None, folder: Path, check_disk: bool = True) -> Path:
    """Download `url` into `folder`, unless it is there already, and return its path.

    `checksum` is MD5 or SHA-256. It is None only where the publisher has none.
    """
    path = folder / url.rsplit("/", 1)[1]
    _fetch(url, checksum, path, check_disk, is_archive=False)
    return path


def _unpack(archive: Path, inside: str, target: Path, check_disk: bool) -> None:
    """Unpack the regular files under `inside`. Links, and names that lead out of that folder, are skipped."""

    def is_inside(name: str) -> bool:
        return Path(name).is_relative_to(inside) and ".." not in Path(name).parts

    title = f"unpacking {archive.name}"
    with atomic_path(target) as partial:
        if check_disk:
            size = round(UNPACKED_GROWTH * archive.stat().st_size)
            require_space([Need(target, size, f"the content of {archive.name}")], _OTHER_FOLDER)
        root = partial.with_name("archive")
        (root / inside).mkdir(parents=True)
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as files:
                files.extractall(root, progress(filter(is_inside, files.namelist()), title, unit="files"))
        else:
            with tarfile.open(archive, "r|*") as tar:
                tar.extraction_filter = getattr(
                    tarfile, "data_filter", None
                )  # new in Python 3.10.12 and 3.11.4
                entries = (entry for entry in tar if entry.isfile() and is_inside(entry.name))
                tar.extractall(root, progress(entries, title, unit="files"))
        (root / inside).rename(partial)


def fetch_archive(
    url: str,
    checksum: str | None,
    folder: Path,
    member: str,
    inside: str | None = None,
    check_disk: bool = True,
) -> None:
    """Download an archive, and unpack its folder `inside` (by default `member`) as `folder/member`, atomically."""
    if (folder / member).is_dir():
        return
    archive = folder / url.rsplit("/", 1)[1]
    _fetch(url, checksum, archive, check_disk, is_archive=True)
    _unpack(archive, member if inside is None else inside, folder / member, check_disk)

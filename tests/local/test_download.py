import hashlib
import http.server
import io
import shutil
import socket
import tarfile
import threading
import time
import zipfile

import pytest

from asrkit.core import AsrkitError
from asrkit.core.progress import readable_size
from local import download, librispeech, mls, vctk
from tests.programs import ROOT

CONTENT = bytes(range(256)) * 400
MD5 = hashlib.md5(CONTENT).hexdigest()


@pytest.fixture
def server(monkeypatch):
    """A server on loopback that can hang up early, ignore ranges, or first give the answers in `refusals`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            site.asked.append((self.path, start))
            site.agents.add(self.headers["User-Agent"])
            if site.refusals:
                status, retry_after = site.refusals.pop(0)
                self.send_response(status)
                if retry_after:
                    self.send_header("Retry-After", retry_after)
                return self.end_headers()
            body = site.files.get(self.path)
            if body is None or start >= len(body):
                return self.send_error(404 if body is None else 416)
            start *= site.ranges
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body) - start))
            self.end_headers()
            self.wfile.write(body[start:][: site.most])

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as site:
        site.files, site.asked, site.ranges, site.most = {"/a.bin": CONTENT}, [], True, None
        site.agents, site.refusals, site.waits = set(), [], []
        monkeypatch.setattr(time, "sleep", site.waits.append)
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture(autouse=True)
def free_space(monkeypatch):
    """Return a function that sets the free bytes of every disk. There are plenty at first."""

    def set_to(size):
        usage = shutil.disk_usage(ROOT)._replace(free=size)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    set_to(10**12)
    return set_to


def archive(files):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def test_a_broken_connection_is_resumed_and_a_finished_file_is_kept(server, tmp_path):
    server.most = 40_000
    for _ in range(2):
        assert download.fetch(f"{server.url}/a.bin", MD5, tmp_path).read_bytes() == CONTENT
    assert [start for _, start in server.asked] == [0, 40_000, 80_000]


@pytest.mark.parametrize(("have", "ranges"), [(500, True), (500, False), (len(CONTENT), True)])
def test_what_a_killed_run_left_is_completed(server, tmp_path, have, ranges):
    (tmp_path / "a.bin.part").write_bytes(CONTENT[:have])
    server.ranges = ranges
    assert (
        download.fetch(f"{server.url}/a.bin", hashlib.sha256(CONTENT).hexdigest(), tmp_path).read_bytes()
        == CONTENT
    )
    assert server.asked == [("/a.bin", have)]


def test_a_wrong_checksum_leaves_no_file(server, tmp_path):
    with pytest.raises(AsrkitError, match="did not have the published checksum"):
        download.fetch(f"{server.url}/a.bin", "0" * 32, tmp_path)
    assert not list(tmp_path.iterdir())


def test_no_connection_and_no_file_get_a_way_out(server, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for site, cause in (
            (f"http://127.0.0.1:{closed.getsockname()[1]}", "refused"),
            (server.url, "Not Found"),
        ):
            with pytest.raises(AsrkitError, match=f"cannot download .*{cause}.*another --mirror"):
                download.fetch(f"{site}/b.bin", MD5, tmp_path)


def test_a_busy_server_gets_longer_and_longer_pauses_and_our_name(server, tmp_path):
    server.refusals = [(503, ""), (500, ""), (502, ""), (429, "60"), (408, "")]
    assert download.fetch(f"{server.url}/a.bin", MD5, tmp_path).read_bytes() == CONTENT
    assert server.waits == [2, 4, 60, 16]
    assert [agent.split()[0] for agent in server.agents] == ["asrkit"]


@pytest.mark.parametrize(("status", "attempts"), [(403, 1), (404, 1), (503, 7)])
def test_only_what_may_pass_is_tried_again_and_not_for_ever(server, tmp_path, status, attempts):
    server.refusals = [(status, "")] * 20
    with pytest.raises(AsrkitError, match="cannot download"):
        download.fetch(f"{server.url}/a.bin", MD5, tmp_path)
    assert len(server.asked) == attempts


def test_the_proxy_of_the_environment_is_used(server, tmp_path, monkeypatch):
    """The server plays the proxy, which gets the whole address as its path."""
    url = f"{server.url}/a.bin"
    server.files = {url: CONTENT}
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url)
    assert download.fetch(url, MD5, tmp_path).read_bytes() == CONTENT


def test_a_server_that_always_starts_over_and_hangs_up_is_given_up(server, tmp_path):
    server.ranges, server.most = False, 1000
    with pytest.raises(AsrkitError, match="closed early"):
        download.fetch(f"{server.url}/a.bin", MD5, tmp_path)


def test_an_archive_is_not_fetched_or_unpacked_without_room_for_it(server, tmp_path, free_space):
    body = server.files["/c.tar.gz"] = archive({"c/d.txt": CONTENT})
    arguments = (f"{server.url}/c.tar.gz", hashlib.md5(body).hexdigest(), tmp_path, "c")
    free_space(2 * len(body))
    with pytest.raises(AsrkitError, match=r"no space left .* for c\.tar\.gz, .* for its content"):
        download.fetch_archive(*arguments)
    assert download.bytes_downloaded(tmp_path / "c.tar.gz") == 0
    download.fetch(*arguments[:3])
    free_space(len(body))
    with pytest.raises(AsrkitError, match=r"no space left .* for the content of c\.tar\.gz"):
        download.fetch_archive(*arguments)
    download.fetch_archive(*arguments, check_disk=False)
    assert (tmp_path / "c" / "d.txt").read_bytes() == CONTENT


def test_librispeech_checks_the_disk_first_and_counts_what_is_there(server, tmp_path, free_space):
    config = librispeech.Config(download_dir=tmp_path, data_dir=tmp_path / "data", mirror=server.url)
    free_space(20 * 10**9)
    with pytest.raises(
        AsrkitError, match=r"20\.0 GB free.* for downloads, .* for unpacked audio, .* for features"
    ):
        librispeech.download(config)
    assert not server.asked
    before = [need.size for need in librispeech.disk_needs(config)]
    (tmp_path / "LibriSpeech" / "train-clean-100").mkdir(parents=True)
    (tmp_path / "dev-clean.tar.gz.part").write_bytes(bytes(1000))
    (tmp_path / "data" / "features" / "dev-other").mkdir(parents=True)
    (tmp_path / "data" / "features" / "dev-other" / "shard").write_bytes(bytes(500))
    after = [need.size for need in librispeech.disk_needs(config)]
    assert [old - new for old, new in zip(before, after)] == [6_387_001_000, 6_706_350_000, 500]


@pytest.mark.parametrize("size", ["mini", "100", "960"])
def test_the_manual_states_the_disk_that_is_checked(tmp_path, size):
    config = librispeech.Config(download_dir=tmp_path, data_dir=tmp_path, size=size, speed_perturb=True)
    sizes = [need.size for need in librispeech.disk_needs(config)]
    row = " | ".join(readable_size(each) for each in (*sizes, sum(sizes)))
    assert f"| `{size}` | {row} |" in (ROOT / "docs" / "preparing.md").read_text(encoding="utf-8")


def test_vctks_address_is_lhotses():
    from lhotse.recipes.vctk import EDINBURGH_VCTK_URL

    assert f"{vctk.Config().mirror}/VCTK-Corpus-0.92.zip" == EDINBURGH_VCTK_URL


def test_an_archive_writes_nothing_outside_its_folder(server, tmp_path):
    body = server.files["/c.tar.gz"] = archive(
        {"./c/d/e.txt": b"kept", "c/../../out.txt": b"", "other.txt": b"", "c/link.txt": str(tmp_path)}
    )
    download.fetch_archive(f"{server.url}/c.tar.gz", hashlib.md5(body).hexdigest(), tmp_path / "in", "c")
    assert sorted(str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*.*")) == [
        "in/c.tar.gz",
        "in/c/d/e.txt",
    ]


@pytest.mark.parametrize(
    ("size", "train", "test"),
    [
        ("mini", ["train-clean-5"], ["dev-clean-2"]),
        (None, ["train-clean-100"], ["test-clean", "test-other"]),
        ("960", ["train-clean-100", "train-clean-360", "train-other-500"], ["test-clean", "test-other"]),
    ],
)
def test_librispeech_fetches_the_parts_of_its_size(server, tmp_path, monkeypatch, size, train, test):
    for number, key in enumerate(librispeech.CHECKSUMS):
        part = key[3:].removesuffix(".tar.gz")
        name = "musan/README" if part == "musan" else f"LibriSpeech/{part}/{number}/1/{number}-1.trans.txt"
        body = server.files[f"/resources/{key}"] = archive({name: f"{number}-1-0 HELLO".encode()})
        monkeypatch.setitem(librispeech.CHECKSUMS, key, hashlib.md5(body).hexdigest())
    config = librispeech.Config(download_dir=tmp_path, mirror=server.url, size=size, musan=True)
    librispeech.download(config)
    corpus = librispeech.read(tmp_path, config)
    assert (list(corpus.train), list(corpus.test)) == (train, test)
    assert corpus.lexicon.is_file() and corpus.lm_arpa.is_file() and (tmp_path / "musan" / "README").is_file()


def test_librispeech_never_tunes_on_a_test_speaker(tmp_path):
    for part, speaker in (("train-clean-5", 1), ("dev-clean", 2), ("dev-clean", 3), ("dev-clean-2", 3)):
        (tmp_path / part / str(speaker) / "1").mkdir(parents=True)
        (tmp_path / part / str(speaker) / "1" / "x.trans.txt").write_text(f"{speaker}-1-0 HELLO")
    assert [
        t.speaker
        for t in librispeech.read(tmp_path, librispeech.Config(corpus_dir=tmp_path)).tuning["dev-clean"]
    ] == ["2"]


def test_mls_takes_its_checksum_from_the_publishers_list(server, tmp_path):
    body = server.files["/mls_polish_opus.tar.gz"] = archive({"mls_polish_opus/train/transcripts.txt": b""})
    server.files["/md5sum.txt"] = f"{hashlib.md5(body).hexdigest()}  mls_polish_opus.tar.gz\n".encode()
    with pytest.raises(AsrkitError, match=r"lists no mls_klingon_opus\.tar\.gz"):
        mls.download(mls.Config(download_dir=tmp_path, mirror=server.url, language="klingon"))
    mls.download(mls.Config(download_dir=tmp_path, mirror=server.url, language="Polish"))
    assert (tmp_path / "mls_polish_opus" / "train" / "transcripts.txt").is_file()


def test_vctks_zip_gets_a_folder_of_its_own(server, tmp_path, monkeypatch):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as files:
        files.writestr("txt/p225/p225_001.txt", "Hello.")
        files.writestr(str(tmp_path / "outside.txt"), "")
    server.files["/VCTK-Corpus-0.92.zip"] = stream.getvalue()
    monkeypatch.setattr(vctk, "CHECKSUM", hashlib.sha256(stream.getvalue()).hexdigest())
    vctk.download(vctk.Config(download_dir=tmp_path, mirror=server.url))
    assert list(tmp_path.rglob("*.txt")) == [tmp_path / "VCTK-Corpus-0.92" / "txt" / "p225" / "p225_001.txt"]

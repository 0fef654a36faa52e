"""The report, opened from the disk in Chromium."""

import functools
import http.server
import shutil
import threading

import numpy as np
import pytest
import soundfile

from asrkit.core.atomic import write_lines
from asrkit.scoring.pages import AudioExcerpt, page_lines
from asrkit.scoring.report import Report

ODD = "\"'><img/src=x/onerror=document.title='run'>"
REFS = {"one": ["a", "b"], "two": ["a", "b"], ODD: [ODD, "b"]}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, tmp_path):
    audio = tmp_path / "my audio" / "50% #1?.flac"
    audio.parent.mkdir()
    soundfile.write(audio, 0.1 * np.sin(np.arange(20 * 16000)), 16000)
    speakers = {"one": "Zoe", "two": "Ann", ODD: ODD}
    first = Report("first", REFS, {"one": ["a", "b"], "two": ["x", "y"], ODD: [ODD, "y"]}, speakers)
    second = Report("second", REFS, {"one": ["x", "y"], "two": ["a", "b"], ODD: [ODD, "y"]}, speakers)
    clips = {"one": AudioExcerpt(audio, 7.0, 7.5), "two": AudioExcerpt(tmp_path / "gone.wav", 0, 1)}
    confidences = {"one": 0.5, "two": 0.9, ODD: 0.1}
    path = tmp_path / "results" / "report.html"
    path.parent.mkdir()
    write_lines(path, page_lines(path.parent, first, second, {"model": ODD}, clips, confidences))
    page = browser.new_page()
    problems = []
    page.on("pageerror", problems.append)
    page.goto(path.as_uri())
    yield page
    assert not problems


def shown(page):
    return page.locator("article:not([hidden]) h3 > bdi").all_text_contents()


def test_text_stays_text(page):
    assert page.locator("img").count() == 0 and page.title() == "Errors on first"
    assert page.locator("summary").text_content() == f"{ODD} and its settings"


def test_it_sorts(page):
    assert shown(page) == ["two", ODD, "one"]
    for label, order in {
        "least confident first": [ODD, "one", "two"],
        "fewest errors first": ["one", ODD, "two"],
        "where B is better first": ["two", ODD, "one"],
        "by speaker": [ODD, "two", "one"],
    }.items():
        page.select_option("[name=order]", label=label)
        assert shown(page) == order


@pytest.mark.parametrize(
    ("name", "value", "left"),
    [
        ("speaker", ODD, [ODD]),
        ("status", "A is better", ["one"]),
        ("errors", "2", ["two"]),
        ("confidence", "0.5", [ODD, "one"]),
        ("search", "ZOE", ["one"]),
    ],
)
def test_it_filters(page, name, value, left):
    (page.select_option if name in ("speaker", "status") else page.fill)(f"[name={name}]", value)
    assert shown(page) == left and page.locator("output").text_content() == f"{len(left)} of 3"


def assert_plays_its_utterance_and_stops(page):
    player = page.locator("audio")
    player.evaluate("audio => { audio.onplaying = () => { audio.began = audio.currentTime } }")
    button = page.locator("button").last
    button.click()
    button.get_by_text("Play", exact=True).wait_for()
    start, end, paused = player.evaluate("audio => [audio.began, audio.currentTime, audio.paused]")
    assert 7.0 <= start < 7.5 <= end < 15 and paused


def test_it_names_a_missing_file_and_plays_another(page, tmp_path):
    gone = page.locator("button").first
    gone.click()
    gone.get_by_text(f"The file is not at file://{tmp_path / 'gone.wav'},").wait_for()
    assert_plays_its_utterance_and_stops(page)


def test_a_copy_at_another_depth_plays(page, tmp_path):
    page.goto((shutil.copytree(tmp_path / "results", tmp_path / "a" / "b") / "report.html").as_uri())
    assert_plays_its_utterance_and_stops(page)


def test_it_plays_behind_a_server_without_range_requests(page, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{server.server_port}/results/report.html")
            assert_plays_its_utterance_and_stops(page)
        finally:
            server.shutdown()

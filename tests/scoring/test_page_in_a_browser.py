"""The pages, opened from the disk in Chromium."""

import functools
import http.server
import re
import shutil
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import soundfile

from asrkit.cli import main
from asrkit.core.atomic import write_lines
from asrkit.inference.labelling.output import LabelledSegment, Recording, write_output
from asrkit.scoring.pages import AudioExcerpt, page_lines
from asrkit.scoring.report import Report
from tests.programs import speak
from tests.variants import write

ODD = "\"'><img/src=x/onerror=document.title='run'>"
REFS = {"one": ["a", "b"], "two": ["a", "b"], ODD: [ODD, "b"]}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page(viewport={"width": 900, "height": 600})


def wait_until_drawn(page):
    page.locator("output", has_text=" of ").wait_for()
    return page


@pytest.fixture
def visit(tab):
    """Return a function that opens an address in the one tab. The page must log no error of its script."""
    problems = []

    def note(problem):
        problems.append(problem)

    def go(address):
        tab.goto(address)
        return wait_until_drawn(tab)

    tab.on("pageerror", note)
    yield go
    tab.remove_listener("pageerror", note)
    assert not problems


@pytest.fixture
def show(visit, tmp_path):
    """Return a function that writes and opens the page of some reports."""

    def call(*arguments, **keywords):
        path = tmp_path / "results" / "report.html"
        write_lines(path, page_lines(path.parent, *arguments, **keywords))
        return visit(path.as_uri())

    return call


@pytest.fixture
def page(show, tmp_path):
    audio = tmp_path / "my audio" / "50% #1?.flac"
    audio.parent.mkdir()
    soundfile.write(audio, 0.1 * np.sin(np.arange(20 * 16000)), 16000)
    speakers = {"one": "Zoe", "two": "Ann", ODD: ODD}
    first = Report("first", REFS, {"one": ["a", "b"], "two": ["x", "y"], ODD: [ODD, "y"]}, speakers)
    second = Report("second", REFS, {"one": ["x", "y"], "two": ["a", "b"], ODD: [ODD, "y"]}, speakers)
    clips = {"one": AudioExcerpt(audio, 7.0, 7.5), "two": AudioExcerpt(tmp_path / "gone.wav", 0, 1)}
    confidences = {"one": 0.5, "two": 0.9, ODD: 0.1}
    return show(first, second, {"model": ODD}, clips, confidences)


def report_of(refs, hyps, **keywords):
    return Report(
        "dev", *({key: text.split() for key, text in each.items()} for each in (refs, hyps)), {}, **keywords
    )


def shown(page):
    return page.locator("article h3 > bdi").all_text_contents()


def found(page, sought):
    page.fill("[name=search]", sought)
    return shown(page)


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


def test_it_filters(page):
    for name, value, left in [
        ("speaker", ODD, [ODD]),
        ("status", "A is better", ["one"]),
        ("errors", "2", ["two"]),
        ("confidence", "0.5", [ODD, "one"]),
    ]:
        choose = page.select_option if name in ("speaker", "status") else page.fill
        choose(f"[name={name}]", value)
        assert shown(page) == left and page.locator("output").text_content() == f"{len(left)} of 3"
        choose(f"[name={name}]", "")


def test_find_searches_the_reference_and_the_hypothesis_and_nothing_else(show, tmp_path):
    refs = {"u-1": "THE CAT SAT DOWN", "u-2": "WE PLAY", "u-3": "你 好 吗", "u-11": "CAFÉ"}
    hyps = refs | {"u-1": "THE HAT SAT"}
    page = show(report_of(refs, hyps), clips={key: AudioExcerpt(tmp_path / "a.wav", 0, 1) for key in refs})
    for sought in ("the cat sat down", "the  hat sat ", "u-1"):
        assert found(page, sought) == ["u-1"]
    assert found(page, "play") == ["u-2"] and found(page, "cafe\u0301") == ["u-11"]
    assert found(page, "你好") == found(page, "你 好") == ["u-3"]
    assert found(page, "wrong") == found(page, "cat hat") == found(page, "down the") == []


def test_after_back_the_list_is_what_the_filters_say(page):
    page.select_option("[name=order]", label="fewest errors first")
    page.fill("[name=errors]", "1")
    page.goto("about:blank")
    page.go_back()
    wait_until_drawn(page)
    assert page.input_value("[name=errors]") == "1" and shown(page) == [ODD, "two"]


@pytest.fixture
def long_page(show, tmp_path):
    refs = {str(index): "a b" for index in range(450)}
    clips = {key: AudioExcerpt(tmp_path / "a.wav", 0, 1) for key in refs}
    return show(report_of(refs, dict.fromkeys(list(refs)[::2], "a b")), clips=clips)


def below_the_bar(page, selector):
    """Return how many pixels lie between the bar and the element."""
    bar, box = (page.locator(each).first.bounding_box() for each in ("form", selector))
    return box["y"] - bar["y"] - bar["height"]


def test_sorting_and_filtering_go_to_the_top_of_the_list(long_page):
    for choose, name, value in [
        (long_page.select_option, "order", "errors 1"),
        (long_page.fill, "errors", "1"),
    ]:
        long_page.evaluate("scrollTo(0, 5000)")
        choose(f"[name={name}]", value)
        assert below_the_bar(long_page, "article") == pytest.approx(0, abs=1)


def test_shift_tab_keeps_the_focus_below_the_bar(long_page):
    long_page.locator("article button").nth(40).focus()
    for _ in range(12):
        long_page.keyboard.press("Shift+Tab")
        assert below_the_bar(long_page, "article :focus") >= 0


def test_scrolling_reaches_every_entry(long_page):
    for count in (200, 400):
        assert len(shown(long_page)) == count
        long_page.keyboard.press("End")
        long_page.locator("article").nth(count).wait_for()
    assert len(set(shown(long_page))) == 450 and long_page.locator("#more").is_hidden()


def test_a_filter_that_hides_what_is_playing_stops_it(show, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(60 * 8000), 8000)
    refs = {"u": "heard", "v": "other"}
    page = show(report_of(refs, refs), clips={"u": AudioExcerpt(tmp_path / "a.wav", 0, 60)})
    page.click("article button")
    while page.locator("audio").evaluate("audio => audio.paused"):
        assert page.text_content("article button") == "Stop"
    for sought, is_paused in (("heard", False), ("other", True), ("", True)):
        page.fill("[name=search]", sought)
        assert page.locator("audio").evaluate("audio => audio.paused") == is_paused
    assert page.text_content("article button") == "Play"


def test_a_comparison_lists_where_the_two_differ_and_frames_the_words(show):
    refs = dict.fromkeys(["same", "tie", "better"], "a b c")
    first = report_of(refs, {"same": "a x c", "tie": "z b x", "better": "a b c"})
    page = show(first, report_of(refs, {"same": "a x c", "tie": "z b y", "better": "a b"}))
    page.select_option("[name=status]", label="A and B differ (2)")
    assert shown(page) == ["tie", "better"]
    page.select_option("[name=status]", label="other words, as many errors (1)")
    assert page.locator("article .own i").all_text_contents() == ["x", "y"]
    assert found(page, "b y") == ["tie"]


def test_a_comparison_names_both_decodes_and_the_settings_that_differ(visit, recipe, trained, capsys):
    recipe.decode(trained, "--epoch", 1, "--beam", 13, "--lm-scale", 1)
    earlier, later = (trained / "decode" / f"epoch-{epoch}-1best" for epoch in (1, 7))
    recipe.decode(trained, "--epoch", 7, "--lm-scale", 1, "--compare-with", earlier, "--confidences")
    assert "confidences: " in capsys.readouterr().out
    page = visit((later / "report-dev-clean-2.html").as_uri())
    assert re.match(
        rf"A is {re.escape(str(later))}: WER .*B is {re.escape(str(earlier))}: WER .*B less A",
        page.text_content("h1 + p"),
    )
    rows = [row.split("\t") for row in page.locator("details[open] tr").all_inner_texts()]
    assert ["epoch", "7", "1"] in rows and ["beam", "16.0", "13.0"] in rows
    assert not {"lm_scale", "method", "version"} & {name for name, *_ in rows}
    assert (
        page.locator("article button").count() == page.locator("small", has_text="confidence").count() == 18
    )


def test_a_page_of_100_000_utterances_is_small_and_finds_the_last(show, tmp_path):
    rng = np.random.default_rng(0)
    vocabulary = np.array(["".join(word) for word in rng.choice(list("ETAOINSHRDLU"), (10_000, 5))], object)
    words = vocabulary[rng.zipf(1.2, (100_000, 15)) % len(vocabulary)].tolist()
    refs = {f"talk-{index:06}": each for index, each in enumerate(words)}
    hyps = {key: [*each[:7], "UH", *each[8:]] for key, each in refs.items()}
    clips = {key: AudioExcerpt(tmp_path / f"{key}.flac", 0, 5) for key in refs}
    page = show(Report("dev", refs, hyps, {}), clips=clips)
    assert (tmp_path / "results" / "report.html").stat().st_size < 12e6
    assert page.text_content("output") == "100,000 of 100,000" and len(shown(page)) == 200
    assert found(page, " ".join(words[-1])) == ["talk-099999"]


def test_segments_page_has_the_unheard_text_and_sets_off_what_was_left_out(visit, exports, tmp_path):
    first, unwritten, second = "HI LO NO ION LO HI NO", "NO NO NO NO NO NO", "ION HI NO LO ION NO HI"
    unheard = "Ion, " * 9 + "ion <noise>."
    pause = " " * 6
    soundfile.write(tmp_path / "book.wav", speak(pause.join(["", unwritten, first, second, ""])), 16000)
    text = write(tmp_path / "book.txt", f"{first}\n{second}\n{unheard}")
    main(
        [
            "segment",
            *map(str, [exports("mmi")[1], tmp_path / "book.wav", text, "--output-dir", tmp_path / "out"]),
        ]
    )
    page = visit((tmp_path / "out" / "report.html").as_uri())
    assert (
        page.locator(".words").last.text_content() == unheard
        and shown(page)[-1] == "words 15 to 24 of the text"
    )
    style = "each => each.map(article => getComputedStyle(article).backgroundColor)"
    rejected, kept, *_, missing = page.locator("article").evaluate_all(style)
    assert rejected == missing != kept
    page.select_option("[name=status]", label="left out (2)")
    assert page.locator(".words").all_text_contents() == [unwritten, unheard]
    rejected, missing = page.locator("small").all_text_contents()
    start, end = map(float, re.search(r"0:(\S+) to 0:(\S+),", rejected).groups())
    assert (start, end) == pytest.approx((0.15 * len(pause), 0.15 * len(pause + unwritten)), abs=0.3)
    assert "left out: what was heard is not in the text" in rejected and "not heard" in missing


def assert_plays_its_utterance_and_stops(page):
    player = page.locator("audio")
    player.evaluate("audio => { audio.onplaying = () => { audio.began = audio.currentTime } }")
    button = page.locator("article button").last
    button.click()
    button.get_by_text("Play", exact=True).wait_for()
    start, end, paused = player.evaluate("audio => [audio.began, audio.currentTime, audio.paused]")
    assert 7.0 <= start < 7.5 <= end < 15 and paused


def test_it_names_a_missing_file_and_plays_another(page, tmp_path):
    gone = page.locator("button").first
    gone.click()
    gone.get_by_text(f"The file is not at file://{tmp_path / 'gone.wav'},").wait_for()
    assert_plays_its_utterance_and_stops(page)


def test_a_copy_at_another_depth_plays(page, visit, tmp_path):
    visit((shutil.copytree(tmp_path / "results", tmp_path / "a" / "b") / "report.html").as_uri())
    assert_plays_its_utterance_and_stops(page)


@contextmanager
def served(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_it_plays_behind_a_server_without_range_requests(page, visit, tmp_path):
    with served(tmp_path) as address:
        assert_plays_its_utterance_and_stops(visit(f"{address}/results/report.html"))


LISTEN = """audio => {
  const context = new AudioContext(), analyser = new AnalyserNode(context, {smoothingTimeConstant: 0});
  context.createMediaElementSource(audio).connect(analyser).connect(context.destination);
  const levels = new Float32Array(analyser.frequencyBinCount);
  audio.pitches = [];
  setInterval(() => {
    analyser.getFloatFrequencyData(levels);
    const loudest = Math.max(...levels);
    if (loudest > -40) audio.pitches.push(levels.indexOf(loudest) * context.sampleRate / analyser.fftSize);
  }, 20);
}"""


@pytest.mark.parametrize("bit_rate", ["VARIABLE", "CONSTANT"])
def test_an_utterance_late_in_a_long_mp3_is_what_is_heard(visit, tmp_path, bit_rate):
    rate, start = 8000, 457
    second = np.arange(rate) / rate
    samples = np.zeros((600, rate), np.float32)  # [seconds, samples]
    samples[np.arange(600) % 70 < 5] = np.random.default_rng(0).normal(0, 0.1, rate)
    samples[start - 1 : start + 2] = 0.4 * np.sin(2 * np.pi * np.outer([500, 1000, 1500], second))
    audio = tmp_path / "talk.mp3"
    soundfile.write(audio, samples.ravel(), rate, bitrate_mode=bit_rate, compression_level=0.5)
    recording = Recording(
        "talk", str(audio), rate, 1, samples.size, [LabelledSegment(start + 0.2, start + 0.8, "A", 1)]
    )
    write_output(tmp_path / "out", [recording], {})
    assert (tmp_path / "out" / "report-audio").exists() == (bit_rate == "VARIABLE")
    with served(tmp_path) as address:  # a page on the disk may play a file, but not analyse it
        page = visit(f"{address}/out/report.html")
        page.click("h1")  # sound needs a gesture first
        page.locator("audio").evaluate(LISTEN)
        page.click("article button")
        page.get_by_text("Play", exact=True).wait_for()
        pitches = page.locator("audio").evaluate("audio => audio.pitches")
    assert pitches and pitches == pytest.approx([1000] * len(pitches), abs=50)

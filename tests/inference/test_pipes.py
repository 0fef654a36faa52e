"""`asrkit transcribe` on a pipe that stays open."""

import os
import signal
import threading

import pysubs2
import pytest

from asrkit.cli import main
from tests.encoded import encode
from tests.programs import speak


@pytest.mark.parametrize(
    ("kind", "flags"), [("a.wav", ["--chunk-ms", "320"]), ("a.wav", []), ("lame.mp3", ["--chunk-ms", "320"])]
)
def test_ctrl_c_keeps_what_was_heard(request, exports, tmp_path, kind, flags):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    _, export = exports("mmi")
    # More than a pipe holds follows the words, so they have been read when the write returns.
    content = encode(tmp_path / kind, speak(" HI LO NO" + 150 * " ")).read_bytes()
    os.mkfifo(tmp_path / "talk")
    finished = threading.Event()

    def record():
        with (tmp_path / "talk").open("wb") as pipe:
            pipe.write(content)
            pipe.flush()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            finished.wait(60)

    threading.Thread(target=record, daemon=True).start()
    with pytest.raises(SystemExit) as ended:
        main(["transcribe", str(export), str(tmp_path / "talk"), *flags, "--output", str(tmp_path / "a.srt")])
    finished.set()
    assert ended.value.code == 130
    assert [cue.text for cue in pysubs2.load(str(tmp_path / "a.srt"))] == ["HI LO NO"]

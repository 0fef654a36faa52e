"""An error's advice leads somewhere: its flags exist, and following it gives a result."""

import ast
import re
import shlex

import pytest

from tests.cli.parsers import flags_of_every_program
from tests.inference.test_transcribe import asrkit, recorded
from tests.programs import ROOT
from tests.recipe.train.test_whisper_encoder import whisper

SCALES = ["--lm-scale", 1, "--blank-penalty", 0, "--word-penalty", 0]


def test_every_flag_that_an_error_or_a_warning_names_is_some_commands():
    named = {}
    for path in (ROOT / "asrkit").rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(call, ast.Call) and re.search("Error$|warning$", ast.unparse(call.func)):
                text = " ".join(str(node.value) for node in ast.walk(call) if isinstance(node, ast.Constant))
                named |= dict.fromkeys(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9]", text), path.name)
    known = flags_of_every_program() | {"--name", "--nproc-per-node"}  # a placeholder, and torchrun's
    assert len(named) > 50
    assert {flag: file for flag, file in named.items() if flag not in known} == {}


def refusal(*words):
    with pytest.raises(SystemExit) as ended:
        asrkit(*words)
    return str(ended.value)


def followed(words, message):
    """Return the command with the flag that the message gives, or without the one that it says to leave out."""
    if found := re.search(r"Leave out (--[\w-]+)", message):
        place = words.index(found[1])
        return words[:place] + words[place + 2 :]
    flag, value = shlex.split(re.search(r"Use (--[\w-]+ \w+)", message)[1])
    return [value if before == flag else word for before, word in zip(["", *words], words)]


def test_the_advice_about_whisper_leads_to_a_transcript(recipe, tmp_path, capsys):
    audio = recorded(tmp_path / "a.wav", " HI NO ")
    whisper(source := tmp_path / "whisper")
    assert "Fine-tune it with train.py --init-from" in refusal(
        "transcribe", source, audio, "--language", "de"
    )
    flags = ("--init-from", source, "--max-steps", 1, "--max-duration", 4, "--valid-wer", "false")
    exp = recipe.train(tmp_path / "exp", *flags, base=[])
    asrkit("export", exp, tmp_path / "export", "--epoch", "last", "--num-threads", 1, *SCALES)
    words = ["transcribe", tmp_path / "export", audio, "--format", "json", "--num-threads", 1]
    live = [*words, "--chunk-ms", "320"]
    for command in (followed(live, refusal(*live)), [*words, "--runtime", "onnx"]):
        capsys.readouterr()
        asrkit(*command)
        assert '"words"' in capsys.readouterr().out


def test_another_toolkits_model_is_not_called_a_wrong_path(tmp_path):
    (tmp_path / "model.nemo").write_bytes(b"tar")
    message = refusal("transcribe", tmp_path / "model.nemo", recorded(tmp_path / "a.wav", " HI "))
    assert "reads no other toolkit's files" in message

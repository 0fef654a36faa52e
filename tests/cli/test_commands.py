"""Every program's settings are declared consistently, and the light commands stay light."""

import dataclasses
import subprocess
import sys
import typing

import pytest

from asrkit.cli import COMMANDS, command_class, main
from asrkit.core.settings import Condition, all_settings
from asrkit.recipe.decode.main import DecodeConfig
from asrkit.recipe.prepare.own_corpus import OwnCorpusConfig
from asrkit.recipe.train.main import TrainConfig


def parts(cls):
    yield from cls.__mro__
    for field in dataclasses.fields(cls):
        hint = typing.get_type_hints(cls)[field.name]
        for part in field.metadata["variant"][1].values() if "variant" in field.metadata else [hint]:
            if dataclasses.is_dataclass(part):
                yield from parts(part)


@pytest.mark.parametrize("cls", [TrainConfig, DecodeConfig, OwnCorpusConfig, *map(command_class, COMMANDS)])
def test_the_tables_of_conditions_and_of_help_name_only_settings_that_exist(cls):
    named = {key for keys in getattr(cls, "HELP_GROUPS", {}).values() for key in keys}
    for part in parts(cls):
        for condition, keys in vars(part).get("ONLY_WITH", {}).items():
            named |= {Condition.parse(condition).key, *keys}
    assert named - {setting.field.name for setting in all_settings(cls)} == set()


def test_help_and_scoring_do_not_import_torch(tmp_path):
    (tmp_path / "ref").write_text("a one two\n")
    code = (
        "import sys; from asrkit.cli import main; main(['--help']); main(); assert 'torch' not in sys.modules"
    )
    words = [sys.executable, "-c", code, "score", "--cer", "ref", "ref"]
    printed = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "transcribe" in printed and "%CER 0.00" in printed


def test_a_yaml_file_cannot_name_a_plugin(tmp_path):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "a.yaml").write_text("plugin: code.py\n")
    with pytest.raises(SystemExit, match=r"a\.yaml:1: plugin can only be given on the command line"):
        main(["transcribe", "model", "a.wav", "--conf", str(tmp_path / "a.yaml")])
    assert not (tmp_path / "ran").exists()

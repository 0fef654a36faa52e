"""The prepare.sh of each recipe and of `asrkit new`, which write out the stages."""

import shutil
import sys

import pytest

from asrkit.recipe.new.scripts import write_rounds, write_scripts
from asrkit.recipe.prepare.stages import STAGES
from tests.programs import RECIPE, ROOT, run
from tests.recipe.prepare.test_data_reruns import Recipe
from tests.recipe.prepare.test_honest_splits import write

THIS_PYTHON = {"VIRTUAL_ENV": sys.prefix, "PYTHON": sys.executable}
RECORDING_PYTHON = """\
#!/bin/sh
while [ $# -gt 2 ]; do shift; done
case $1 in
  settings) echo "stage=$FIRST stop_stage=$LAST" ;;
  */install.py) ;;
  *) echo "$1 $2" ;;
esac
"""
WRITTEN_BY_RELEASES = """\
#!/usr/bin/env bash
exec "$PYTHON" -c 'import pathlib, sys, asrkit.recipe
asrkit.recipe.prepare_main(pathlib.Path(sys.argv.pop(1)).resolve().parent)' "$0" "$@"
"""
OWN_STAGE = """
if [ "$stage" -le 6 ] && [ "$stop_stage" -ge 6 ]; then
  log "Stage 6: mine"
  touch "$data_dir/mine"
fi
"""


def stages_run(output):
    return [int(line.split()[1].rstrip(":")) for line in output.splitlines() if line.startswith("Stage ")]


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setattr("asrkit.corpus.checking.report.draw_histograms", lambda _, path: path.touch())  # slow
    recipe = Recipe(tmp_path / "it's $(my) recipe")
    write_scripts(recipe.folder)
    recipe.prepare("--stop-stage", 5)
    return recipe


@pytest.mark.parametrize("name", [*sorted(path.parent.name for path in ROOT.glob("egs/*/prepare.sh")), "new"])
def test_a_script_runs_the_stages_of_prepare_main_in_their_order(tmp_path, name):
    """The script runs as written, with a Python that only prints each command and the flag that it gets."""
    python = write(tmp_path / "bin" / "python", RECORDING_PYTHON)
    python.chmod(0o755)
    write_scripts(tmp_path)
    script = tmp_path / "prepare.sh" if name == "new" else ROOT / "egs" / name / "prepare.sh"
    stages = [stage for stage in STAGES if (name, stage.command) != ("new", "download")]
    for first, last in [(0, 100), *((stage.number, stage.number) for stage in STAGES)]:
        env = {"VIRTUAL_ENV": str(tmp_path), "PYTHON": str(python), "FIRST": str(first), "LAST": str(last)}
        assert run(script, "--flag=a b", env=env) == "".join(
            f"Stage {stage.number}: {stage.title}\n{stage.command} --flag=a b\n"
            for stage in stages
            if first <= stage.number <= last
        )


def test_help_lists_the_flags_and_runs_no_stage():
    output = run(RECIPE / "prepare.sh", "--help", env=THIS_PYTHON)
    assert (
        "--stop-stage" in output and "--librispeech-lm" in output and "\nStage 1: manifests\n" not in output
    )


def test_a_misspelt_recipe_gets_the_list_of_recipes():
    output = run(sys.executable, "-m", "local", "libri", "lang", cwd=ROOT, succeeds=False)
    assert output.startswith("error: ") and "librispeech" in output


def test_a_conf_that_only_the_first_command_could_read_is_refused(tmp_path):
    write_scripts(tmp_path)
    command = '"$0" --conf <(echo "lm_order: 2")'
    assert "--conf is a pipe" in run(
        "bash", "-c", command, tmp_path / "prepare.sh", env=THIS_PYTHON, succeeds=False
    )


def test_a_stage_of_ones_own_gets_the_settings_of_the_yaml_file(own):
    script = own.folder / "prepare.sh"
    write(script, script.read_text() + OWN_STAGE)
    write(own.conf, own.conf.read_text() + "stage: 5\n")
    assert stages_run(run(script, env=THIS_PYTHON)) == [5, 6]
    assert (own.folder / "data" / "mine").exists()


def test_a_run_with_nothing_stale_builds_nothing_and_loads_no_torch(own):
    output = run(own.folder / "prepare.sh", env=THIS_PYTHON | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in output.splitlines() if line.startswith("import time")}
    steps = [
        line for line in output.splitlines() if line.startswith(("  manifests/", "  features/", "  lang_"))
    ]
    assert stages_run(output) == [1, 2, 3, 4, 5]
    assert len(steps) > 10 and all(line.endswith("up to date") for line in steps)
    assert "numpy" in imported and imported.isdisjoint({"torch", "lhotse"})


def test_flags_that_a_late_stage_refuses_are_not_stored(own, tmp_path):
    settings = own.folder / "data" / "settings.yml"
    before = settings.read_text()
    flags = [
        "--lm-arpa",
        shutil.copy(own.lang / "lm.arpa", tmp_path),
        "--add-text",
        write(tmp_path / "a", "a kite"),
    ]
    output = run(own.folder / "prepare.sh", "--stage", 3, *flags, env=THIS_PYTHON, succeeds=False)
    assert stages_run(output) == [3, 4] and "add_text needs an LM that is estimated here" in output
    assert settings.read_text() == before


def test_a_stages_command_runs_by_hand_with_the_stored_settings(own):
    own.prepare("--lm-prune", 0, "--stop-stage", 3)
    assert "QUICK BROWN FOX" not in (own.lang / "lm.arpa").read_text()
    assert "--lm-prune=0" in run(sys.executable, "-m", "asrkit.recipe.prepare", ".", "lm", cwd=own.folder)
    assert "QUICK BROWN FOX" in (own.lang / "lm.arpa").read_text()


def test_the_script_that_a_release_wrote_still_works(own):
    script = write(own.folder / "prepare.sh", WRITTEN_BY_RELEASES)
    assert stages_run(run(script, "--stage", 4, env=THIS_PYTHON)) == [4, 5]


def test_a_sets_name_stays_text_in_the_script_of_rounds(tmp_path):
    name = "a}$(touch ran)'"
    write_rounds(tmp_path, tmp_path, None, "python", [name])
    settings = (tmp_path / "rounds.sh").read_text().split("\nasrkit()")[0]
    assert (
        run("bash", write(tmp_path / "start.sh", settings + '\necho "$weights"')) == f"{name}=2,labelled=1\n"
    )
    assert not (tmp_path / "ran").exists()

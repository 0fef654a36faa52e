import ast
import graphlib
import subprocess
import sys

import pytest

from tests.programs import ROOT

PACKAGE = ROOT / "asrkit"
BELOW = {"core": [], "training": ["core"], "fsa": ["core"], "lang": ["fsa", "core"]}
BELOW |= {name: ["lang", *BELOW["lang"]] for name in ("data", "losses", "scoring")}
BELOW["models"] = ["losses", *BELOW["losses"]]
BELOW["decoding"] = ["models", *BELOW["models"]]
BELOW["corpus"] = ["data", *BELOW["data"]]
BELOW["inference"] = [name for name in BELOW if name != "training"]
BELOW["recipe"] = list(BELOW)
BELOW["cli"] = [name for name in BELOW if name != "training"]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imported(path):
    """Yield the module of each import, wherever in the file it stands."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in node.names:
                inner = f"{node.module}.{name.name}"
                yield inner if inner in MODULES else node.module


@pytest.mark.parametrize("layer", [path.parent.name for path in PACKAGE.glob("*/__init__.py")])
def test_imports_point_one_way(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        for name in imported(path):
            top, *rest = name.split(".")
            assert top not in ("local", "egs", "tools", "tests"), path
            assert top != "asrkit" or not rest or rest[0] in (layer, *BELOW[layer]), f"{path} imports {name}"


def test_no_modules_import_each_other_in_a_cycle():
    graph = {name: set(imported(path)) & set(MODULES) for name, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_using_a_model_loads_nothing_of_training_or_of_the_importers():
    program = "import sys; from asrkit.inference import Transcriber; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "asrkit.inference.transcriber" in loaded.stdout.split()
    assert not [
        name
        for name in loaded.stdout.split()
        if name.startswith(("asrkit.training", "asrkit.recipe", "asrkit.corpus"))
    ]

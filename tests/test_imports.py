import ast

import pytest

from tests.programs import ROOT

LOWER = {"core": [], "training": ["core"], "fsa": ["core"], "lang": ["fsa", "core"]}
LOWER |= {name: ["lang", "fsa", "core"] for name in ("data", "models", "losses", "decoding")}
LOWER |= {"recipe": list(LOWER), "cli": [*LOWER, "recipe"]}


@pytest.mark.parametrize("package", [path.parent.name for path in (ROOT / "asrkit").glob("*/__init__.py")])
def test_imports_point_one_way(package):
    for path in (ROOT / "asrkit" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in node.names:
                    top, *rest = f"{getattr(node, 'module', '')}.{name.name}".lstrip(".").split(".")
                    assert top not in ("local", "egs", "tools", "tests"), path
                    assert top != "asrkit" or rest[0] in (package, *LOWER[package]), path

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fp8lightning"
LAYERS = ["app", "plugins", "distributed", "backends", "optim", "layers", "ops"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_down(layer):
    allowed = [*LAYERS[LAYERS.index(layer) :], "formats"]
    for path in (PACKAGE / layer).rglob("*.py"):
        for top, below, *_ in (f"{name}.".split(".") for name in imports(path)):
            assert top != "fp8lightning" or below in allowed, f"{path} imports {below}"
            assert top != "lightning" or layer == "plugins", f"{path} imports Lightning"
            assert top != "triton" or path.name == "jit.py", f"{path} imports Triton"


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


def test_the_modules_import_no_circle():
    files = PACKAGE.rglob("*.py")
    modules = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in files}
    graph = {
        module: {m for name in imports(path) for m in (name, name.rpartition(".")[0]) if m in modules}
        for module, path in modules.items()
    }
    TopologicalSorter(graph).prepare()


def test_the_product_imports_no_test_library():
    for path in PACKAGE.rglob("*.py"):
        assert not {name.partition(".")[0] for name in imports(path)} & {"unittest", "pytest"}, path

"""Imports point one way, and the tests' folders mirror the source's."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

from tests.helpers import ROOT
from tests.helpers.subprocesses import run_python

FIXTURES = ROOT / "tests/fixtures"
IMPORT_ORDER = [
    "lace_hf.format",
    "lace_hf.audio",
    "lace_hf.quantization",
    "lace_hf.hub",
    "lace_hf.backbones",
    "lace_hf.codec",
    "lace_hf.files",
    "lace_hf.demo",
    "lace_hf.data",
    "lace_hf.lm",
    "lace_hf.tts",
    "lace_hf.export",
    "lace_hf.training",
    "lace_hf.evaluation",
    "lace_hf.cli",
    "training",
    "hub_cards",
    "benchmarks",
]


def modules(*tops):
    paths = (path for top in tops for path in (ROOT / top).rglob("*.py") if not path.is_relative_to(FIXTURES))
    names = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    return {name.removesuffix(".__init__"): path for name, path in names.items() if "-" not in name}


SOURCE = modules("lace_hf", "training", "hub_cards", "benchmarks")
TESTS = modules("tests")
MODULES = SOURCE | TESTS


def imported_by(name):
    """All that a module imports, inside functions and for type checking too."""
    package = name if MODULES[name].stem == "__init__" else name.rpartition(".")[0]
    # A package that imports lazily lists its imports in a stub.
    paths = filter(Path.exists, (MODULES[name], MODULES[name].with_suffix(".pyi")))
    for node in ast.walk(ast.parse("".join(path.read_text(encoding="utf-8") for path in paths))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (full if (full := f"{base}.{alias.name}") in MODULES else base for alias in node.names)


IMPORTS = {name: set(imported_by(name)) for name in MODULES}


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) > len(MODULES)


def place(name):
    """Where a module's folder stands in the order. The package's top-level modules come before all folders."""
    folders = [index for index, folder in enumerate(IMPORT_ORDER) if f"{name}.".startswith(f"{folder}.")]
    return folders[0] if folders else -1


def test_each_folder_imports_only_those_before_it():
    packages = {name for name, path in SOURCE.items() if path.stem == "__init__"}
    assert {name for name in packages if place(name) < 0} == {"lace_hf"}
    entry_points = {"lace_hf", "lace_hf.__main__"}
    imports = [(name, other) for name in SOURCE.keys() - entry_points for other in IMPORTS[name]]
    assert [(name, other) for name, other in imports if place(other) > place(name)] == []


def test_inference_imports_neither_training_nor_publishing():
    program = "import sys, lace_hf.cli.main; from lace_hf import *; print(*sys.modules)"
    loaded = run_python("-c", program).stdout.split()
    assert "lace_hf.codec.modeling_lace_codec" in loaded
    assert [name for name in loaded if name.startswith(("lace_hf.training", "lace_hf.cli.publishing"))] == []


def test_training_does_not_need_the_command_line_nor_the_format_a_model():
    for folder, forbidden in [("lace_hf.training", "lace_hf.cli"), ("lace_hf.format", ("torch", "transformers"))]:
        found = {other for name, others in IMPORTS.items() if name.startswith(folder) for other in others}
        assert found
        assert not [other for other in found if other.startswith(forbidden)]


def test_no_test_or_helper_imports_a_test_or_a_benchmark():
    forbidden = r"benchmarks\b|tests\.(?!helpers\b)"
    assert [(name, other) for name in TESTS for other in IMPORTS[name] if re.match(forbidden, other)] == []
    # Nor does a program that a test keeps in a string.
    in_text = re.compile(rf"\b(?:from|import) (?:{forbidden})")
    assert [name for name, path in TESTS.items() if in_text.search(path.read_text(encoding="utf-8"))] == []


def test_the_folders_of_tests_mirror_those_of_the_package():
    packages = {name.removeprefix("lace_hf.") for name, path in SOURCE.items() if path.stem == "__init__"}
    top_level = {name.split(".")[1] for name in SOURCE if name.startswith("lace_hf.")} & packages
    tested = {".".join(name.split(".")[1:-1]) for name, path in TESTS.items() if path.stem.startswith("test_")}
    assert top_level <= tested - {""} <= packages


def test_what_is_not_a_test_is_among_the_helpers():
    others = {name for name, path in TESTS.items() if not path.stem.startswith(("test_", "__init__"))}
    assert {name for name in others if not name.startswith("tests.helpers.")} == {"tests.conftest"}

"""The layer table in docs/architecture.md is the rule: each package imports only those of lower layers."""

import ast
import importlib
import inspect
import re
from graphlib import TopologicalSorter
from typing import get_args

from ftlaunch.processes.task import ChildTask
from tests.driving import ROOT

FILES = {
    ".".join([package, *file.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(".__init__"): file
    for folder, package in (("launcher", "ftlaunch"), ("recipes", "ftlaunch.recipes"))
    for file in (ROOT / folder).rglob("*.py")
    if file.parent != ROOT / "launcher" or not file.name.startswith("__")
}
ROWS = re.findall(r"(?m)^\| (\d+) \| (.*?) \|", (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"))
LAYERS = {package: int(layer) for layer, packages in ROWS for package in re.findall(r"`(\w+)`", packages)}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level or "attach" in file.parts, f"{file} has a relative import"
            yield from (node.module or "", *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


IMPORTS = {name: FILES.keys() & set(imports_of(file)) for name, file in FILES.items()}


def package_of(module):
    return module.split(".")[1]


def test_each_package_imports_only_lower_layers():
    assert set(map(package_of, FILES)) == LAYERS.keys()
    upward = [
        f"{module} imports {target}"
        for module, targets in IMPORTS.items()
        for target in targets
        if package_of(target) != package_of(module) and LAYERS[package_of(target)] >= LAYERS[package_of(module)]
    ]
    assert upward == []


def test_what_attaches_to_a_script_imports_no_ftlaunch():
    attached = [file for name, file in FILES.items() if package_of(name) == "attach"]
    assert len(attached) > 5
    assert [name for file in attached for name in imports_of(file) if name.split(".")[0] == "ftlaunch"] == []


def test_no_module_imports_itself_through_others():
    assert set(TopologicalSorter(IMPORTS).static_order()) == FILES.keys()  # It raises on a cycle.


def test_each_child_task_declares_the_types_of_its_function():
    declaring = [name for name, file in FILES.items() if "= ChildTask[" in file.read_text(encoding="utf-8")]
    values = [value for name in declaring for value in vars(importlib.import_module(name)).values()]
    tasks = [value for value in values if isinstance(value, ChildTask)]
    assert len(tasks) >= 15
    for task in tasks:
        module, _, name = task.function.partition(":")
        signature = inspect.signature(getattr(importlib.import_module(module), name))
        arguments = tuple(parameter.annotation for parameter in signature.parameters.values())
        assert get_args(task.__orig_class__) == (arguments, signature.return_annotation or type(None)), task.function


def files_with(pattern, outside=()):
    found = (name for name, file in FILES.items() if re.search(pattern, file.read_text(encoding="utf-8")))
    return [name for name in found if package_of(name) not in outside]


def test_few_files_ask_whether_a_task_generates_or_weights_are_sharded():
    """Others read the task's `Workload`, or leave it to the `Mesh`."""
    assert len(files_with(r"\.generates\b|task == .grpo.", outside=("planning", "config"))) <= 3
    assert files_with(r"strategy [!=]= .fsdp.", outside=("planning", "parallel")) == []


def test_only_the_migrations_know_of_earlier_releases():
    assert [name for name in files_with(r"\b0\.[12]\.0\b") if ".migrations." not in name] == []


def test_the_product_uses_no_tools_for_tests():
    assert [
        name for name, file in FILES.items() if any(map(re.compile("unittest|pytest").match, imports_of(file)))
    ] == []

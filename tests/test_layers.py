"""Imports go one way, and no module reaches into another."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pybridge_impute as pbi

PACKAGE = Path(pbi.__file__).parent
LAYERS = [
    {"__main__", ""},
    {"cli"},
    {"studies", "testing", "auditing", "install"},
    {"contract"},
    {"report"},
    {"plots"},
    {"evaluation"},
    {"inference", "diagnostics"},
    {"imputers"},
    {"core"},
    {"files"},
    {"r"},
    {"native"},
    {"formula"},
    {"data"},
    {"common"},
    {"errors", "compat", "_version", "_pickles"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
FILES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts): file
    for file in PACKAGE.rglob("*.py")
}
MODULES = {name.removesuffix("__init__").rstrip("."): file for name, file in FILES.items()}


@cache
def list_nodes(file):
    return list(ast.walk(ast.parse(file.read_text("utf-8"))))


def list_imports():
    """Each (importing module, imported module, imported name), also inside functions."""
    for module, file in MODULES.items():
        package_name = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
        for node in list_nodes(file):
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package_name)
                names = [f"{base}.{alias.name}" for alias in node.names]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for package, _, path in (name.partition(".") for name in names):
                if package == PACKAGE.name:
                    source_module, _, name = (
                        (path, "", "") if path in MODULES else path.rpartition(".")
                    )
                    yield module, source_module, name


def get_layer_name(module):
    return module.partition(".")[0]


def test_imports_go_down():
    violations = {
        (get_layer_name(upper), get_layer_name(lower), upper) for upper, lower, _ in list_imports()
    }
    assert ("cli", "errors", "cli") in violations
    # These stand on the public API, like any user.
    users = {("cli", ""), ("studies", ""), ("auditing", "")}
    assert [
        (module, lower)
        for upper, lower, module in violations
        if upper != lower and (upper, lower) not in users and DEPTH[upper] >= DEPTH[lower]
    ] == []


def test_imports_form_no_circle():
    graph = {module: set() for module in MODULES}
    for upper, lower, _ in list_imports():
        graph[upper] |= {lower} - {upper}
    assert "core.engines" in graph["core.method"]
    TopologicalSorter(graph).prepare()


def test_studies_need_only_the_public_api():
    used = {
        get_layer_name(lower)
        for upper, lower, _ in list_imports()
        if get_layer_name(upper) == "studies"
    }
    assert used <= {"", "studies", "errors", "common"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_module_reads_the_private_names_of_another():
    violations = [(upper, name) for upper, _, name in list_imports() if is_private(name)]
    for module, file in MODULES.items():
        nodes = list_nodes(file)
        local_names = {
            node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        }
        stored = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
        local_names |= {getattr(node, "attr", None) or getattr(node, "id", None) for node in stored}
        local_names |= {
            "_replace",
            "_asdict",
            "_fields",
            "_make",
            "_exit",
        }  # Public in the standard library.
        violations += [
            (module, node.attr)
            for node in nodes
            if isinstance(node, ast.Attribute)
            and is_private(node.attr)
            and node.attr not in local_names
        ]
    assert {f"{module}: {name}" for module, name in violations if module != "compat"} == set()

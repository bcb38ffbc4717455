"""Imports run one way: between files, between folders and between crates."""

import tomllib

import pytest

from support import ROOT
from support.imports import find_circle, python_graph, rust_graph

WORKSPACE = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]


@pytest.mark.parametrize("crate", WORKSPACE["members"])
def test_no_rust_modules_import_each_other_in_a_circle(crate):
    graph = rust_graph(ROOT / crate / "src")
    assert graph
    assert not (circle := find_circle(graph)), "; ".join(circle)


@pytest.mark.parametrize("folder", ["libs/python", "e2e"])
def test_no_python_modules_import_each_other_in_a_circle(folder):
    graph = python_graph(ROOT / folder)
    assert any(graph.values())
    assert not (circle := find_circle(graph)), "; ".join(circle)


def test_nothing_imports_a_test():
    imported = set().union(*python_graph(ROOT / "e2e").values())
    assert not [module for module in imported if module[-1].startswith("test_")]


def all_dependencies(crate):
    manifest = tomllib.loads((ROOT / crate / "Cargo.toml").read_text())
    names = set(manifest.get("dependencies", {}))
    paths = [WORKSPACE["dependencies"][n]["path"] for n in names if n.startswith("tranche-")]
    return names.union(*map(all_dependencies, paths))


@pytest.mark.parametrize("crate", ["operator/scheduler", "libs/heap"])
def test_the_algorithms_need_neither_kubernetes_nor_cuda(crate):
    forbidden = {"kube", "k8s-openapi", "cudarc", "nvml-wrapper"}
    assert forbidden <= all_dependencies("cli")
    assert not forbidden & all_dependencies(crate)


@pytest.mark.parametrize(
    ("files", "is_circle"),
    [
        ({"a": "use crate::b::B;", "b": "use super::{a::{self, A}, c};", "c": ""}, True),
        ({"a": "fn f() { crate::b::g() }", "b": "use crate::A;", "lib": "pub use a::A;"}, True),
        ({"a/mod": "fn f() { b::g() }", "a/b": "use super::A;"}, True),
        ({"a/mod": "", "a/x": "use crate::b::B;", "a/y": "", "b": "use crate::a::y::Y;"}, True),
        ({"a/mod": "pub use b::B;", "a/b": "use super::A;"}, False),
        ({"a": "use crate::b::B;", "b": '// crate::a::A\nconst S: &str = "crate::a::A";'}, False),
        ({"a": "use crate::b::B;", "b": "#[cfg(test)]\nmod tests {\n use crate::a::A;\n}"}, False),
    ],
)
def test_a_circle_is_told_from_what_only_looks_like_one(tmp_path, files, is_circle):
    for name, code in {"lib": "", **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.rs").write_text(code)
    assert bool(find_circle(rust_graph(tmp_path))) == is_circle

"""Which source files import which, in Rust and in Python. Unit tests are left out.

A module is a tuple of names from its crate's or package's root, and a graph maps each module to
those that it imports.
"""

import ast
import graphlib
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

Module = tuple[str, ...]
Graph = dict[Module, set[Module]]

COMMENTS_AND_LITERALS = re.compile(
    r"""//[^\n]*|/\*.*?\*/|r(\#+)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
TEST_MODULE = re.compile(
    r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+ \{\n.*?^\}", re.DOTALL | re.MULTILINE
)
TEST_FILE = re.compile(r"#\[cfg\(test\)\]\s*(?:pub\S* )?mod (\w+);")
USE = re.compile(r"(pub\S* )?\buse ([^;]+);")
QUALIFIED_NAME = re.compile(r"(?<![:\w])\w+(?:::\w+)+")


def expand_use(tree: str) -> Iterator[tuple[str, Module]]:
    """Each name that a `use` declaration binds, with the path that it stands for."""
    prefixes: list[Module] = [()]
    for item, separator in re.findall(r"([^{},]*)([{},]|$)", tree):
        path_text, _, alias = item.strip().partition(" as ")
        path = prefixes[-1] + tuple(name for name in path_text.split("::") if name)
        if separator == "{":
            prefixes.append(path)
            continue
        if path_text:
            path = path[:-1] if path[-1] == "self" else path
            yield alias or path[-1], path
        if separator == "}":
            prefixes.pop()


class Crate:
    """The files under one `src` folder."""

    def __init__(self, folder: Path) -> None:
        self.code: dict[Module, str] = {}
        for file in folder.rglob("*.rs"):
            module = file.relative_to(folder).with_suffix("").parts
            module = module[:-1] if module[-1] in ("mod", "lib", "main") else module
            code = COMMENTS_AND_LITERALS.sub("", file.read_text())
            self.code[module] = self.code.get(module, "") + TEST_MODULE.sub("", code)
        tests = [(*m, name) for m, code in self.code.items() for name in TEST_FILE.findall(code)]
        for module in list(self.code):
            if any(module[: len(test)] == test for test in tests):
                del self.code[module]
        self.bound_names = {
            module: dict(binding for _, tree in USE.findall(code) for binding in expand_use(tree))
            for module, code in self.code.items()
        }

    def definer(self, module: Module, path: Module) -> Module | None:
        """The file that defines what `path` means in `module`, through any re-exports."""
        if not path:
            return module
        name, rest = path[0], path[1:]
        if name in ("crate", "super", "self"):
            return self.definer({"crate": (), "super": module[:-1], "self": module}[name], rest)
        if (*module, name) in self.code:
            return self.definer((*module, name), rest)
        target = self.bound_names.get(module, {}).get(name)
        if target is None or name == "*":
            return module
        first = target[0]
        is_ours = first in ("crate", "super", "self") or (*module, first) in self.code
        return self.definer(module, target + rest) if is_ours else None

    def imports_of(self, module: Module) -> set[Module]:
        body = USE.sub("", self.code[module])
        paths = [tuple(name.split("::")) for name in QUALIFIED_NAME.findall(body)]
        for is_public, tree in USE.findall(self.code[module]):
            for name, path in expand_use(tree):
                # Re-exporting a name is not using it.
                if not is_public or name in re.findall(r"\w+", body):
                    paths.append(path)
        definers = (self.definer(module, path) for path in paths)
        return {other for other in definers if other is not None and other != module}


def rust_graph(folder: Path) -> Graph:
    crate = Crate(folder)
    return {module: crate.imports_of(module) for module in crate.code}


def python_graph(folder: Path) -> Graph:
    """The graph of the modules that can be imported with `folder` on Python's path."""
    files = {file.relative_to(folder).with_suffix("").parts: file for file in folder.rglob("*.py")}
    modules = {parts: parts[:-1] if parts[-1] == "__init__" else parts for parts in files}
    graph: Graph = {module: set() for module in modules.values()}
    for parts, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names = [tuple(alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = parts[: -node.level] if node.level else ()
                base += tuple(node.module.split(".")) if node.module else ()
                names = [(*base, a.name) if (*base, a.name) in graph else base for a in node.names]
            else:
                continue
            graph[modules[parts]].update(name for name in names if name in graph)
        graph[modules[parts]].discard(modules[parts])
    return graph


def find_circle(graph: Graph) -> list[str]:
    """The imports that form one circle among the entries of some folder, or none.

    A subfolder counts as one entry, so two folders that import each other are a circle even if no
    two files are.
    """
    imported: dict[tuple[Module, str], set[tuple[Module, str]]] = defaultdict(set)
    examples = {}
    for importer, targets in sorted(graph.items()):
        for target in sorted(targets):
            shared = 0
            while importer[shared : shared + 1] == target[shared : shared + 1]:
                shared += 1
            # The folder's own file is the entry with no name.
            source, sink = (
                (module[:shared], "".join(module[shared : shared + 1]))
                for module in (importer, target)
            )
            imported[source].add(sink)
            examples[source, sink] = f"/{'/'.join(importer)} imports /{'/'.join(target)}"
    try:
        graphlib.TopologicalSorter(imported).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        return [examples[step] for step in pairwise(circle)]
    return []

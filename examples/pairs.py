"""Pairs of texts: a query and its passage, or a prompt and its answer."""

import ast
import pathlib
import re
import sysconfig

NOT_LIBRARY = {"idlelib", "lib2to3", "site-packages", "test", "turtledemo"}


def from_tsv(path):
    """Reads lines of `query<TAB>passage`, and skips blank ones."""
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        pair = tuple(field.strip() for field in line.split("\t"))
        if len(pair) == 2 and all(pair):
            yield pair
        elif line.strip():
            raise ValueError(f"Line {number} of {path} is not `query<TAB>passage`.")


def from_standard_library():
    """The first sentence of each function's docstring, and the function's name."""
    for names, node, text in _documented_functions():
        sentence = " ".join(re.split(r"\.\s|\n\n", text)[0].split())
        if node.name not in sentence:  # That would give the answer away.
            yield sentence, ".".join([*names, node.name])


def code_and_docstrings():
    """Each function's code, and the first paragraph of its docstring."""
    for _, node, text in _documented_functions():
        del node.body[0]
        yield f"{ast.unparse(node)} Docstring:", text.split("\n\n")[0]


def _documented_functions():
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    for path in sorted([*root.glob("*.py"), *root.glob("*/*.py")]):
        module = path.relative_to(root).with_suffix("").parts
        if module[0] not in NOT_LIBRARY:
            names = [name for name in module if name != "__init__"]
            yield from _documented(ast.parse(path.read_bytes()), names)


def _documented(scope, names):
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from _documented(node, [*names, node.name])
        elif isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
            yield names, node, text


def distinct(pairs):
    """Drops a pair that repeats a query or a passage: it would be a false negative."""
    queries, passages = set(), set()
    for query, passage in pairs:
        if query not in queries and passage not in passages:
            queries.add(query)
            passages.add(passage)
            yield query, passage

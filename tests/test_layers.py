"""The imports of src/ against the table in docs/architecture.md, and that page against src/."""

import functools
import re
from collections import defaultdict

from support import ROOT

SOURCE = ROOT / "src"


def module_of(file):
    parts = file.relative_to(SOURCE).with_suffix("").parts
    return parts[:-1] if parts[-1] == "mod" else parts


def paths_in(text):
    """Yields each path that starts with `crate`, `super` or `self`, with the groups of a `use` multiplied out."""
    for start in re.finditer(r"(?<![\w:])(?:crate|super|self)::", text):
        groups, path = [], []
        for token in re.compile(r"\w+|::|\S").finditer(text, start.start()):
            if token[0] == "{" and text[token.start() - 2 : token.start()] == "::":
                groups.append(list(path))
            elif token[0] in ",}" and groups:
                yield path
                path = list(groups[-1] if token[0] == "," else groups.pop())
                if not groups:
                    break
            elif token[0] != "::" and (groups or not path or text[token.start() - 1] == ":"):
                path.append(token[0])
            elif token[0] != "::":
                yield path
                break


@functools.cache
def imports():
    """Returns the pairs of a module and a path that it names, both from the crate's root. Tests are left out."""
    pairs = set()
    for file in SOURCE.rglob("*.rs"):
        if file.parent == SOURCE or file.stem == "tests":
            continue
        module = module_of(file)
        code = re.sub(r"//.*", "", re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", file.read_text())[0])
        for path in paths_in(code):
            base = () if path[0] == "crate" else module[: len(module) - path.count("super")]
            pairs.add((module, (*base, *(part for part in path if part not in ("crate", "super", "self")))))
    return pairs


def test_a_folder_imports_only_from_those_above_it_in_the_table():
    table = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("##")[0]
    layers = re.findall(r"^\| `(\w+)/`", table, re.MULTILINE)
    assert sorted(layers) == sorted(entry.name for entry in SOURCE.iterdir() if entry.is_dir())
    edges = {(module[0], path[0]) for module, path in imports() if path and path[0] in layers}
    assert {("server", "runtime"), ("scheduler", "engine")} <= edges
    assert [edge for edge in edges if layers.index(edge[1]) > layers.index(edge[0])] == []


def test_the_files_and_folders_in_one_folder_import_each_other_in_no_circle():
    modules = {module_of(file) for file in SOURCE.rglob("*.rs")}
    siblings = defaultdict(set)
    for module, path in imports():
        depth = next((depth for depth, pair in enumerate(zip(module, path, strict=False)) if pair[0] != pair[1]), None)
        if depth is not None and path[: depth + 1] in modules:
            siblings[module[: depth + 1]].add(path[: depth + 1])
    assert ("server", "driver") in siblings["server", "kserve"]

    def circle_from(trail, seen):
        for other in sorted(siblings.get(trail[-1], ())):
            if other == trail[0]:
                return trail
            if other not in seen and (seen.add(other) or (found := circle_from([*trail, other], seen))):
                return found
        return None

    circles = filter(None, (circle_from([module], set()) for module in sorted(siblings)))
    assert [" > ".join("::".join(module) for module in circle) for circle in circles] == []


def test_the_files_and_the_code_that_the_page_shows_are_real():
    page = (ROOT / "docs/architecture.md").read_text()
    named = re.findall(r"`(\w+/[\w/]+\.rs)`", page)
    assert len(named) > 30 and [name for name in named if not (SOURCE / name).is_file()] == []
    source = "".join(file.read_text() for file in SOURCE.rglob("*.rs"))
    lines = "".join(re.findall(r"```rust\n(.*?)```", page, re.DOTALL)).splitlines()
    assert lines and [line for line in lines if line.strip() not in source] == []

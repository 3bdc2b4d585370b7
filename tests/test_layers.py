"""The imports of src/ against the table in docs/architecture.md."""

import re

from support import ROOT


def imported(text):
    """The top modules that follow `crate::`, alone or in a group."""
    for start in re.finditer(r"\bcrate::(\w+|\{)", text):
        if start[1] != "{":
            yield start[1]
            continue
        depth, is_first = 1, True
        for token in re.finditer(r"\w+|[{},]", text[start.end() :]):
            depth += (token[0] == "{") - (token[0] == "}")
            if depth == 0:
                break
            if is_first and token[0][0].isalpha():
                yield token[0]
            is_first = depth == 1 and token[0] == ","


def test_a_module_imports_only_from_its_row_and_those_above():
    table = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("##")[0]
    rows = [re.findall(r"`(\w+)/?`", line.split("|")[1]) for line in table.splitlines() if line.startswith("| `")]
    height = {name: position for position, row in enumerate(rows) for name in row}
    edges = set()
    for file in (ROOT / "src").rglob("*.rs"):
        own = file.relative_to(ROOT / "src").parts[0].removesuffix(".rs")
        edges |= {(own, other) for other in imported(file.read_text()) if other != own and other[0].islower()}
    assert {("server", "runtime"), ("access", "config")} <= edges
    assert [(own, other) for own, other in edges if height[other] > height[own] or (other, own) in edges] == []

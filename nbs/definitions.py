"""How the site shows an exported cell: a heading, its signatures as they are written, and its source in a fold.

nbdev's own `show_doc` prints a class as a function with no methods, lists a cell's names backwards, and has to import
torch for every page. `make docs` puts this processor in its place. It reads the cells and runs none of them.
"""

import ast
import re

from execnb.nbio import mk_cell
from nbdev.process import Processor

Definition = ast.FunctionDef | ast.ClassDef


def is_public(node: ast.stmt) -> bool:
    "Whether `node` defines a function, class or method that a user calls."
    return isinstance(node, Definition) and (not node.name.startswith("_") or node.name in ("__init__", "__call__"))


def outline(node: Definition, lines: list[str]) -> str:
    "The source of `node` up to the end of its docstring, and for a class its fields and public methods too."
    start, first = min(part.lineno for part in [node, *node.decorator_list]), node.body[0]
    if ast.get_docstring(node):
        head, members = lines[start - 1 : first.end_lineno], node.body[1:]
    else:
        body = min(part.lineno for part in [first, *getattr(first, "decorator_list", [])])
        head, members = lines[start - 1 : max(body - 1, node.lineno)], node.body
    if isinstance(node, ast.FunctionDef):
        return "\n".join(head)
    fields = [member for member in members if isinstance(member, ast.AnnAssign | ast.Assign)]
    field_lines = [line for field in fields for line in lines[field.lineno - 1 : field.end_lineno]]
    methods = [outline(member, lines) for member in members if is_public(member)]
    return "\n\n".join(filter(None, ["\n".join(head), "\n".join(field_lines), *methods]))


def fenced(code: str, classes: str = "") -> str:
    return f"`````{{.python {classes}}}\n{code}\n`````"


def render(source: str, show_all: bool) -> str:
    "The Markdown for one exported cell. Empty for a cell of imports."
    lines, nodes = source.splitlines(), ast.parse(source).body
    if all(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes):
        return ""
    defined = [node for node in nodes if isinstance(node, Definition)]
    public, parts = [node for node in defined if is_public(node)], []
    # nbdev links a name in backticks to an anchor of that name in lower case. A heading carries the first public one.
    names = [node.name for node in defined if node not in public[:1]]
    names += [f"{node.name}.{part.name}" for node in defined for part in node.body if isinstance(part, Definition)]
    anchors = "".join(f'<span id="{name.lower()}"></span>' for name in names)
    if public:
        title = ", ".join(f"`{node.name}`" for node in public)
        parts.append(f"### {title} {anchors} {{#{public[0].name.lower()} .definition}}")
    elif anchors:
        parts.append(f"<div>{anchors}</div>")
    if show_all:
        return "\n\n".join([*parts, fenced(source, ".exported")])
    if public:
        parts.append(fenced("\n\n\n".join(outline(node, lines) for node in public), ".exported"))
    private = ", ".join(f"<code>{node.name}</code>" for node in defined)
    summary = f"Source of {private}" if private and not public else "Source"
    return "\n\n".join([*parts, f"<details><summary>{summary}</summary>", fenced(source), "</details>"])


def unnested(markdown: str) -> str:
    "nbdev links a name in backticks even in the text of a link. This keeps the outer link, which the author chose."
    return re.sub(r"\[([^\[\]]*)\[(`[^`]+`)\]\([^)]*\)([^\[\]]*)\]\(", r"[\1\2\3](", markdown)


class Definitions(Processor):
    "Replaces each exported cell by what `render` makes of it."

    def begin(self) -> None:
        self.nb.has_docs_ = any("exec_doc" in cell.directives_ for cell in self.nb.cells)  # only such a page is run
        for index, cell in enumerate(self.nb.cells):
            if cell.cell_type == "markdown":
                cell.source = unnested(cell.source)
            elif cell.directives_.keys() & {"export", "exports", "exporti"} and "hide" not in cell.directives_:
                self.nb.cells[index] = mk_cell(render(cell.source, "exports" in cell.directives_), "markdown")

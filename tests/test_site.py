"""The built site and the README lead nowhere that does not exist. `make docs` builds the site and runs these."""

import re
import runpy
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
SITE = ROOT / "_docs"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.ids, self.links = {""}, []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.ids |= {value for name, value in attributes if name == "id"}
        self.links += [value for name, value in attributes if name in ("href", "src") and value]


@cache
def read(path):
    text = path.read_text(encoding="utf-8")
    return Page(MarkdownIt().enable("table").render(text) if path.suffix == ".md" else text)


@cache
def find(start, path, root):
    target = (start / unquote(path).lstrip("/")).resolve()
    return target, target.exists() and target.is_relative_to(root.resolve())


def broken_links(page, root):
    "The links in `page` to a file or an anchor that `root` lacks. Other sites are not asked."
    broken = []
    for link in read(page).links:
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        start = root if url.path.startswith("/") else page.parent
        target, found = find(start, url.path or page.name, root)
        if not found or target.suffix == ".html" and unquote(url.fragment) not in read(target).ids:
            broken.append(link)
    return broken


def test_the_checker_finds_missing_files_and_anchors(tmp_path):
    links = ["a.html#here", "/a.html", "#", "https://example.org/b", "b.html", "a.html#gone", "../"]
    (tmp_path / "a.html").write_text('<p id="here">' + "".join(f'<a href="{link}">' for link in links))
    assert broken_links(tmp_path / "a.html", tmp_path) == ["b.html", "a.html#gone", "../"]


def test_an_exported_cell_shows_its_public_outline_and_folds_its_source():
    render = runpy.run_path(str(ROOT / "nbs" / "definitions.py"))["render"]
    public = '@dataclass\nclass Box:\n    "Holds."\n\n    size: int  # in bytes\n\n    def open(self, *, force=False):'
    source = f"{public}\n        return _lid()\n\n    def _shut(self):\n        pass\n\n\ndef _lid():\n    return '```'"
    heading_and_code = [
        token for token in MarkdownIt().parse(render(source, False)) if token.type in ("inline", "fence")
    ]
    heading, outline, folded = (token.content.strip() for token in heading_and_code)
    assert (outline, folded) == (public, source) and "{#box " in heading and 'id="box.open"' in heading
    assert "<details>" not in render(source, True) and render("import torch", False) == ""


def test_readme_links():
    assert broken_links(ROOT / "README.md", ROOT) == []


@pytest.mark.site
def test_site_links():
    pages = sorted(SITE.rglob("*.html"))
    assert pages, "There is no site. Run: make docs"
    broken = [f"{page.relative_to(SITE)}: {link}" for page in pages for link in broken_links(page, SITE)]
    assert not broken, "\n".join(broken)
    assert [page.name for page in pages if "</code>](" in page.read_text(encoding="utf-8")] == []  # left as Markdown


@pytest.mark.site
def test_every_notebook_is_in_the_sidebar():
    linked = {link.removeprefix("./") for link in read(SITE / "index.html").links}
    notebooks = [path.relative_to(ROOT / "nbs").as_posix() for path in (ROOT / "nbs").rglob("*.ipynb")]
    # nbdev drops a number from the front of a notebook's name.
    pages = {re.sub(r"(\d+[a-z]*_)?(\w+)\.ipynb$", r"\2.html", path) for path in notebooks if "/." not in f"/{path}"}
    assert pages - linked == set()


def test_the_reading_order_names_notebooks_that_exist():
    named = re.findall(r"[\w/]+\.ipynb", (ROOT / "_quarto.yml").read_text(encoding="utf-8"))
    assert named and [name for name in named if not (ROOT / "nbs" / name).exists()] == []

"""The README and the pages under docs/, as Markdown tokens."""

from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class Example(NamedTuple):
    """A fenced block. `mark` is the text of the HTML comment just above it, if there is one."""

    location: str
    language: str
    code: str
    mark: str


def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def iterate_examples():
    for page in PAGES:
        tokens = parse_page(page)
        for previous, token in zip([None, *tokens], tokens, strict=False):
            if token.type == "fence" and token.info:
                comment = previous.content.strip() if previous.type == "html_block" else ""
                mark = comment[4:-3].strip() if comment.startswith("<!--") else ""
                yield Example(f"{page.name}:{token.map[0] + 1}", token.info, token.content, mark)

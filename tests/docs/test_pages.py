"""The docs' links, and the lists that must match the code."""

import itertools
import re
from urllib.parse import urlsplit

import pytest
from support.doc_examples import PAGES, ROOT, parse_page

import bigquant_spark as bq
from bigquant_spark import cli
from bigquant_spark.importers.bigdl.registry import READERS
from bigquant_spark.preprocessing import ErrorCause


def list_links(page):
    inline_tokens = (child for token in parse_page(page) for child in token.children or ())
    return [
        urlsplit(target)
        for child in inline_tokens
        if (target := child.attrGet("href") or child.attrGet("src"))
    ]


def list_anchors(page):
    """As GitHub makes them from the headings."""
    parsed = parse_page(page)
    headings = (text.content for tag, text in itertools.pairwise(parsed) if tag.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_code_words(*pages):
    """The words of the inline code and the examples."""
    code = (part for page in pages for part in re.findall(r"`+([^`]+)`+", page.read_text("utf-8")))
    return {word for part in code for word in [part, *re.findall(r"[\w-]+", part)]}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_link_targets_exist(page):
    for link in list_links(page):
        if not link.scheme:
            target = page.parent / link.path if link.path else page
            assert target.exists()
            assert not link.fragment or link.fragment in list_anchors(target), link.geturl()


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {ROOT / link.path for link in list_links(PAGES[0])}


def test_the_api_page_has_every_name_and_cause():
    assert {*bq.__all__, *ErrorCause} <= list_code_words(ROOT / "docs/api.md")


def test_the_bigdl_page_has_every_layer():
    readable = {kind.removeprefix("quantized.") for kind in READERS if not kind.endswith("Graph")}
    assert readable | set(bq.nn.__all__) - {"Module", "Node"} <= list_code_words(ROOT / "docs/bigdl.md")


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_flag_is_described(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    flags = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    words = list_code_words(*PAGES)
    assert {flag for flag in flags if flag not in words and flag[2:].replace("-", "_") not in words} == set()

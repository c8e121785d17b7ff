"""Rendering as text, JSON and HTML, from Python and from the command line."""

import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from support import networks

import bigquant_spark as bq
from bigquant_spark.cli import main

NAMES_WITH_MARKUP = ["<script>alert(1)</script>", "[bold]\x1b[2J", '"><img src=x>']


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements = []
        self.texts = []
        self.feed(html)

    @property
    def tags(self):
        return [tag for tag, _ in self.elements]

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(params=["compare", "inspect", "profile"])
def command(request, tmp_path, monkeypatch):
    """The arguments of a report command, for a model whose layer names contain markup."""
    monkeypatch.chdir(tmp_path)
    float_model = networks.build_mlp(names=NAMES_WITH_MARKUP)
    float_model.save("float.bq")
    bq.quantize(float_model).save("model.bq")
    np.save("rows.npy", networks.make_features(20))
    if request.param == "compare":
        return ["compare", "float.bq", "model.bq", "--input", "rows.npy"]
    return [request.param, "model.bq"]


def test_report_command_escapes_layer_names(command, capsys):
    assert main([*command, "--html", "report.html"]) == 0
    text = capsys.readouterr().out
    assert NAMES_WITH_MARKUP[0] in text
    assert "[bold]\\x1b[2J" in text
    assert "\x1b" not in text

    html = Path("report.html").read_text("utf-8")
    page = ParsedHtml(html)
    assert {NAMES_WITH_MARKUP[0], NAMES_WITH_MARKUP[2]} <= set(page.texts)
    assert "\x1b" not in html
    assert "rect" in page.tags
    assert not {"script", "img", "link"} & set(page.tags)


def test_report_command_writes_layer_names_to_json_unchanged(command, capsys):
    assert main([*command, "--json"]) == 0
    assert [layer["name"] for layer in json.loads(capsys.readouterr().out)["layers"]] == NAMES_WITH_MARKUP


def test_report_command_does_not_overwrite_a_model_with_html(command, capsys):
    assert main([*command, "--html", "model.bq", "--overwrite"]) == 1
    assert "already exists" in capsys.readouterr().err


def test_notebook_html_is_a_fragment():
    tags = ParsedHtml(bq.inspect(networks.build_cnn())._repr_html_()).tags
    assert tags[0] == "div"
    assert "svg" in tags
    assert "body" not in tags


def test_bar_heights_are_proportional_to_the_values():
    page = ParsedHtml(bq.inspect(networks.build_mlp()).to_html())
    mac_bars = [attrs for tag, attrs in page.elements if tag == "rect"][-3:]
    heights = np.array([float(bar["height"]) for bar in mac_bars])
    macs = np.array([48 * 96, 96 * 64, 64 * 10])
    np.testing.assert_allclose(heights / heights.max(), macs / macs.max(), rtol=1e-3)

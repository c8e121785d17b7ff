"""`bigquant compare --tolerance` as a gate."""

import json

import numpy as np
import pytest
from support.networks import build_mlp, make_features

import bigquant_spark as bq
from bigquant_spark import cli


@pytest.fixture
def arguments(tmp_path):
    build_mlp().save(tmp_path / "float.bq")
    bq.quantize(build_mlp(), make_features(500)).save(tmp_path / "model.bq")
    np.save(tmp_path / "rows.npy", make_features(200, seed=2))
    models = [(tmp_path / name).as_uri() for name in ("float.bq", "model.bq")]
    return ["compare", *models, "--input", str(tmp_path / "rows.npy"), "--json"]


def test_compare_exits_with_3_only_past_the_tolerance(arguments, capsys):
    assert cli.main(arguments) == 0
    error = json.loads(capsys.readouterr().out)["relative_error"]
    assert cli.main([*arguments, "--tolerance", str(error)]) == 0
    capsys.readouterr()
    assert cli.main([*arguments, "--tolerance", str(error / 2)]) == 3
    output = capsys.readouterr()
    assert json.loads(output.out)["tolerance"] == error / 2
    assert "over --tolerance" in output.err


@pytest.mark.parametrize("tolerance", ["0", "nan", "inf"])
def test_compare_rejects_an_invalid_tolerance(arguments, capsys, tolerance):
    assert cli.main([*arguments, "--tolerance", tolerance]) == 1
    assert "--tolerance must be a positive number" in capsys.readouterr().err

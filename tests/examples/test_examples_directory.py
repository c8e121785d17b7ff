from pathlib import Path

import pytest
from support.examples import EXAMPLES_DIRECTORY


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES_DIRECTORY.glob("*.py")))
def test_example_has_a_test_that_runs_it(name):
    source = Path(__file__).with_name(f"test_{name}.py").read_text()
    assert "run_example(" in source
    assert f'"{name}"' in source

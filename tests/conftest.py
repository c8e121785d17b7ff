import os
import shutil
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
from support import guard_pages, kernel_sets

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime, an oracle, reports its use by default
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
for name in [name for name in os.environ if name.startswith("AWS_")]:  # a developer's own endpoint and keys
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# benchmarks/ is not installed. Last on the path, so that the source directory cannot hide an installed package.
sys.path.append(str(Path(__file__).parents[1]))


def pytest_addoption(parser):
    parser.addoption("--hub", action="store_true", help="also run the tests that download models")
    parser.addoption("--cluster", action="store_true", help="also run the tests that start Spark clusters")
    parser.addoption("--slow", action="store_true", help="also run the tests that build large models")
    parser.addoption("--connect", action="store_true", help="connect to Spark through a local Connect server")
    parser.addoption(
        "--sanitized", type=Path, help="use the kernels built in this directory, on guarded buffers"
    )
    parser.addoption("--arm", type=Path, help="also score with this aarch64 Python, which `make arm` builds")
    parser.addoption("--fuzz-seconds", type=float, default=0, help="keep fuzzing model files for this long")


def pytest_configure(config):
    if directory := config.getoption("--sanitized"):
        kernel_sets.load_kernel_sets(directory)


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not item.config.getoption("--hub"):
        pytest.skip("downloads a model from Hugging Face: pass --hub")
    if item.get_closest_marker("cluster") and not item.config.getoption("--cluster"):
        pytest.skip("starts Spark processes of its own: pass --cluster")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("builds large models: pass --slow")
    if item.get_closest_marker("classic") and item.config.getoption("--connect"):
        pytest.skip("needs a SparkContext, which Spark Connect lacks")


@pytest.fixture(scope="session")
def test_data():
    """The directory of public images, texts, tables and ONNX files, which the project cannot ship."""
    directory = os.environ.get("BIGQUANT_TEST_DATA")
    if not directory:
        pytest.skip("needs real data: set BIGQUANT_TEST_DATA")
    return Path(directory)


@pytest.fixture(params=kernel_sets.KERNEL_SETS)
def kernel_set_name(request):
    with kernel_sets.use_kernel_set(request.param):
        yield request.param


@pytest.fixture
def guarded_buffers():
    with guard_pages.use_guard_pages():
        yield


@pytest.fixture(autouse=True)
def _guard_pages_if_sanitized(request):
    if request.config.getoption("--sanitized"):
        request.getfixturevalue("guarded_buffers")


@pytest.fixture(autouse=True, scope="session")
def _block_default_cloud_endpoints():
    """Fails a test that would open AWS, GCS, Azure or HDFS in this process, before it makes a request."""

    def fail_test(location):
        pytest.fail(f"{location} is not on the test server. Use the fixture s3_directory.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyarrow.fs.resolve_s3_region", fail_test)
        patch.setattr("bigquant_spark.storage._open_root", fail_test)
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def spark(request, tmp_path_factory):
    from support import spark_sessions

    session = spark_sessions.start_session(
        request.config.getoption("--connect"), tmp_path_factory.mktemp("spark")
    )
    yield session
    session.stop()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs an S3 server: install SeaweedFS from conda-forge, and put `weed` on the PATH")
    from support.s3_server import S3Server

    server = S3Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def s3_directory(s3_server, monkeypatch):
    """The URI of an empty directory on the test server, with the environment set to reach it."""
    from support.s3_server import BUCKET

    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"

"""A real S3 server for the tests: SeaweedFS, on loopback."""

import contextlib
import json
import socket
import subprocess
import time
from pathlib import Path

import pyarrow.fs

from bigquant_spark.storage import write_file

BUCKET = "bigquant-test"
ACCESS_KEY = "BIGQUANTTESTACCESSKEY"
SECRET_KEY = "bigquant-test-secret-0123456789"
REGION = "us-east-1"

_START_TIMEOUT_SECONDS = 180
_SERVICES = "master", "volume", "filer", "s3"


class S3Server:
    """Keeps its ports and its data across `stop` and `start`."""

    def __init__(self, directory):
        self._directory = directory
        self._process = None
        flags = [f"-{service}.port{suffix}" for service in _SERVICES for suffix in ("", ".grpc")]
        self._ports = dict(zip(flags, _find_free_ports(len(flags)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self._ports['-s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_REGION": REGION,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        credentials = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        identity = {"name": "test", "credentials": [credentials], "actions": ["Admin"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def create_client(self):
        """A client that shares no code with the product."""
        return pyarrow.fs.S3FileSystem(
            access_key=ACCESS_KEY,
            secret_key=SECRET_KEY,
            region=REGION,
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
            retry_strategy=pyarrow.fs.AwsDefaultS3RetryStrategy(1),
        )

    def list_keys(self, uri):
        """The sorted paths of the objects below `uri`, relative to it."""
        path = uri.partition("://")[2]
        selector = pyarrow.fs.FileSelector(path, recursive=True, allow_not_found=True)
        entries = self.create_client().get_file_info(selector)
        return sorted(entry.path.removeprefix(f"{path}/") for entry in entries if entry.is_file)

    def start(self):
        """Returns when the server accepts writes."""
        command = [
            "weed",
            "-logtostderr",
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.electionTimeout=200ms",
            "-master.heartbeatInterval=50ms",
            "-master.volumeSizeLimitMB=4096",
            "-volume.max=32",
            "-volume.minFreeSpace=10MiB",
            "-volume.preStopSeconds=0",
            "-filer.localSocket=filer.sock",
            "-s3",
            "-s3.config=s3.json",
            "-s3.localSocket=s3.sock",
            "-s3.port.iceberg=0",
            *(f"{flag}={port}" for flag, port in self._ports.items()),
        ]
        log_path = self._directory / "server.log"
        with log_path.open("ab") as log:
            self._process = subprocess.Popen(command, cwd=self._directory, stdout=log, stderr=log)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        client = self.create_client()
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                client.create_dir(BUCKET)
                with client.open_output_stream(f"{BUCKET}/ready") as stream:
                    stream.write(b"ready")
                return
            time.sleep(0.3)
        self.stop()
        raise RuntimeError(f"SeaweedFS did not start:\n{log_path.read_text()[-2000:]}")

    def stop(self):
        """Kills the server, as a crash would."""
        self._process.kill()
        self._process.wait()
        for service in _SERVICES:  # no flag changes these paths
            port = self._ports[f"-{service}.port.grpc"]
            Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)


def upload_directory(directory, uri):
    for path in filter(Path.is_file, directory.rglob("*")):
        write_file(f"{uri}/{path.relative_to(directory)}", path.read_bytes())


def _find_free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]

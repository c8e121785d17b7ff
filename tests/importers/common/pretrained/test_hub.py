"""Imports by id from a local mirror of the Hub, and then in offline mode."""

import contextlib
import hashlib
import http.server
import json
import threading
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants
from support.checkpoints import create_pooling_module, write_bert, write_modules

import bigquant_spark as bq

MODEL_ID = "someone/embedder"
COMMIT = "c" * 40
UNUSED_FILES = {"README.md", "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "train_args.json"}


class MirrorHandler(http.server.BaseHTTPRequestHandler):
    """By default, and unlike the Hub itself, a 404 response names no commit."""

    def do_GET(self):
        files = self.server.files
        path = urlsplit(self.path).path
        if "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            content = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            content = json.dumps({"id": MODEL_ID, "sha": COMMIT}).encode()
        else:
            filename = path.split("/", 5)[5]
            self.server.requested_files.add(filename)
            content = files.get(filename)
        self.send_response(404 if content is None else 200)
        if content is not None or self.server.names_commit_in_404:
            self.send_header("X-Repo-Commit", COMMIT)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
            content = b""
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def directory(tmp_path):
    return write_modules(write_bert(tmp_path / "model"), create_pooling_module(pooling_mode="cls"))


@pytest.fixture
def mirror(directory, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.files = {
            path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*.*")
        }
        server.files |= dict.fromkeys(UNUSED_FILES, b"unused")
        server.requested_files = set()
        server.names_commit_in_404 = False
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()


def assert_imports_offline(directory):
    constants.HF_HUB_OFFLINE = True
    assert bq.import_model(MODEL_ID).content_hash == bq.import_model(directory).content_hash


def test_import_requests_only_the_needed_files(mirror):
    bq.import_model(MODEL_ID)
    assert mirror.requested_files == mirror.files.keys() - UNUSED_FILES


def test_cached_import_requests_no_file_and_prints_nothing(mirror, capfd):
    bq.import_model(MODEL_ID)
    mirror.requested_files.clear()
    capfd.readouterr()
    bq.import_model(MODEL_ID)
    assert not mirror.requested_files
    assert capfd.readouterr() == ("", "")


def test_unsupported_config_is_rejected_before_weights_are_downloaded(mirror):
    config = json.loads(mirror.files["config.json"]) | {"hidden_act": "unheard_of"}
    mirror.files["config.json"] = json.dumps(config).encode()
    with pytest.raises(bq.ModelError, match="hidden_act"):
        bq.import_model(MODEL_ID)
    assert "model.safetensors" not in mirror.requested_files


def test_offline_import_works_after_online_import(directory, mirror):
    assert bq.import_model(MODEL_ID).content_hash == bq.import_model(directory).content_hash
    assert_imports_offline(directory)


def test_offline_import_works_after_snapshot_download(directory, mirror):
    huggingface_hub.snapshot_download(MODEL_ID)
    assert_imports_offline(directory)


def test_offline_import_works_from_cache_without_file_list(directory, mirror):
    """Such a cache results from hf_hub_download alone, which records each file that the Hub reports as absent."""
    mirror.names_commit_in_404 = True
    absent_files = [
        "adapter_config.json", "added_tokens.json", "config_sentence_transformers.json",
        "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json",
    ]  # fmt: skip
    for name in "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet":
        absent_files.append(f"sentence_{name}_config.json")
    for filename in *mirror.files, *absent_files:
        with contextlib.suppress(huggingface_hub.errors.RemoteEntryNotFoundError):
            huggingface_hub.hf_hub_download(MODEL_ID, filename)
    assert_imports_offline(directory)


@pytest.mark.parametrize("has_file_list", [False, True])
def test_offline_import_does_not_treat_uncached_file_as_absent(mirror, has_file_list):
    filenames = ["config.json", "model.safetensors", "vocab.txt"]
    if has_file_list:
        huggingface_hub.snapshot_download(MODEL_ID, allow_patterns=filenames)
    for filename in filenames:
        huggingface_hub.hf_hub_download(MODEL_ID, filename)
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(bq.ModelError, match=r"did not return its modules\.json"):
        bq.import_model(MODEL_ID)


def test_offline_import_rejects_uncached_model(mirror):
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(bq.ModelError, match="import the model once online"):
        bq.import_model(MODEL_ID)

import logging
import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the suite runs a process per core
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(autouse=True)
def own_folder_and_cache(tmp_path, monkeypatch):
    """Each test runs in an empty folder, with an empty cache beside it."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("LM_DATAMODULE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def encoded(monkeypatch):
    """The names of the files that get encoded, in order."""
    from lm_datamodule.encoding import chunks

    names, encode = [], chunks._run_encoder

    def record(encoder, job, out):
        names.extend(os.path.basename(part.input.name) for part in job)
        encode(encoder, job, out)

    monkeypatch.setattr(chunks, "_run_encoder", record)
    return names


@pytest.fixture
def s3(monkeypatch):
    from tests.servers import S3

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    yield (server := S3())
    server.stop()


@pytest.fixture
def web():
    from tests.servers import Web

    yield (server := Web())
    server.stop()

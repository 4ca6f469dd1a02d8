"""On a Ray cluster that runs on loopback, with usage reporting off."""

import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest

from lm_datamodule.cli.main import main
from lm_datamodule.reading import file_input
from tests.support import PROSE, jsonl, write

WORDS = ["prepare", "data=text", "data.source.path=data"]


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray on loopback
        import ray

        options = {"include_dashboard": False, "object_store_memory": 100 << 20, "_temp_dir": folder}
        with pytest.MonkeyPatch.context() as home:
            # Without this file in its home, Ray asks cloud metadata addresses where it runs, even with reporting off.
            write(f"{folder}/ray_bootstrap_config.yaml", "{}")
            home.setenv("HOME", folder)
            ray.init(address="local", num_cpus=2, _node_ip_address="127.0.0.1", log_to_driver=False, **options)
        yield
        ray.shutdown()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def entries(cache):
    return {path.name: path.read_bytes() for path in Path(cache, "entries").glob("*.bin")}


def holder_of(lock):
    """The worker of this test's cluster that has the file open."""
    for child in psutil.Process().children(recursive=True):
        try:
            if any(file.path == str(lock) for file in child.open_files()):
                return child
        except psutil.Error:
            continue


def test_ray_writes_the_bytes_of_a_local_run_though_a_worker_is_killed(cluster, monkeypatch, cache_dir):
    monkeypatch.setattr(file_input, "PART_BYTES", 4 << 20)
    jsonl("data/a.jsonl", ({"text": PROSE[i : i + 9000]} for i in range(1500)))
    write("data/b.txt", PROSE * 20)
    main([*WORDS, "data.cache_dir=local"])
    assert len(entries("local")) > 6
    killed, done = [], threading.Event()

    def kill_one():
        while not killed and not done.wait(0.002):
            for draft in cache_dir.glob("entries/*.tmp"):
                if (worker := holder_of(draft)) is not None:
                    worker.kill()
                    killed.append(worker.pid)
                    break

    (killer := threading.Thread(target=kill_one)).start()
    try:
        main([*WORDS, "--ray", "auto"])
    finally:
        done.set()
        killer.join()
    assert killed and entries(cache_dir) == entries("local")

    lost, *others = sorted(cache_dir.glob("entries/*.bin"), key=os.path.getsize, reverse=True)
    lost.unlink()
    started = time.time()
    main([*WORDS, "--ray", "auto"])
    assert entries(cache_dir) == entries("local") and all(path.stat().st_mtime < started for path in others)


def test_a_bad_row_is_reported_as_it_is_locally(cluster, capsys):
    jsonl("data/a.jsonl", [{"text": "a"}, {"text": None}])
    with pytest.raises(SystemExit):
        main([*WORDS, "--ray", "auto"])
    assert f'error: {os.path.abspath("data/a.jsonl")}, line 2: "text" is null' in capsys.readouterr().err

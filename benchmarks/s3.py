"""A real S3 server on loopback: SeaweedFS, whose `weed` must be on the PATH. conda-forge has it as seaweedfs."""

import contextlib
import json
import shutil
import socket
import socketserver
import subprocess
import threading
import time

import boto3
import botocore.exceptions

KEYS = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def options(endpoint):
    """For fsspec."""
    return {"client_kwargs": {"endpoint_url": endpoint, **KEYS}}


class Server:
    def __init__(self, folder, ports):
        self._folder, self._ports, self.endpoint = folder, ports, f"http://127.0.0.1:{ports['s3.port']}"
        self.client = boto3.client("s3", endpoint_url=self.endpoint, **KEYS)

    def upload(self, folder, prefix):
        for path in folder.iterdir():
            self.client.put_object(Bucket="data", Key=f"{prefix}/{path.name}", Body=path.read_bytes())

    def link(self, prefix, name, others):
        """More objects beside the only one under `prefix`. They share its chunks, and so take no room."""
        saved = self._folder / "links.meta"
        self._shell(f"fs.meta.save -o {saved} /buckets/data/{prefix}")
        record = saved.read_bytes()
        assert all(len(other) == len(name) for other in others)
        saved.write_bytes(b"".join(record.replace(name.encode(), other.encode()) for other in others))
        self._shell(f"fs.meta.load -v=false {saved}")

    @contextlib.contextmanager
    def counted(self):
        """An endpoint that passes everything on, and a list of the sizes of all that it sent back."""
        sent, port = [], self._ports["s3.port"]

        def relay(source, target, sizes):
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 20):
                    sizes.append(len(data))
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        class Relay(socketserver.BaseRequestHandler):
            def handle(self):
                with socket.create_connection(("127.0.0.1", port)) as upstream:
                    threading.Thread(target=relay, args=(self.request, upstream, []), daemon=True).start()
                    relay(upstream, self.request, sent)

        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
            proxy.daemon_threads = True
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{proxy.server_address[1]}", sent
            proxy.shutdown()

    def _shell(self, line):
        where = (
            f"-{part}=127.0.0.1:{self._ports[f'{part}.port']}.{self._ports[f'{part}.port.grpc']}"
            for part in ("master", "filer")
        )
        subprocess.run(
            ["weed", "shell", *where], input=line.encode(), check=True, capture_output=True, cwd=self._folder
        )


@contextlib.contextmanager
def server(folder):
    """With an empty bucket, "data"."""
    if not shutil.which("weed"):
        raise SystemExit("This section needs SeaweedFS: put its `weed` on the PATH.")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    keys = [{"accessKey": "dummy", "secretKey": "dummy"}]
    (folder / "s3.json").write_text(
        json.dumps({"identities": [{"name": "a", "credentials": keys, "actions": ["Admin"]}]})
    )
    ports = {
        f"{part}.port{kind}": _free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    command = ["weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-volume.max=100"]
    command += [
        "-master.volumeSizeLimitMB=1000",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        f"-s3.config={folder / 's3.json'}",
    ]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            made = Server(folder, ports)
            for _ in range(60):
                with contextlib.suppress(botocore.exceptions.BotoCoreError):
                    made.client.create_bucket(Bucket="data")
                    break
                time.sleep(1)
            yield made
        finally:
            process.kill()
    shutil.rmtree(folder)

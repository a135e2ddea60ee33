"""A real S3 server on loopback, and a gate before it that a test can shut."""

import json
import os
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.harness import wait_for

KEY, SECRET = "test-access-key", "test-secret-8d1f0c52b7"
BUCKET = "tests"


def environment(port, host="127.0.0.1"):
    """Everything is explicit, so that no client looks for a profile or a metadata service."""
    return {
        "AWS_ENDPOINT_URL": f"http://{host}:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://{host}:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": host,
        "no_proxy": host,
    }


class Seaweed:
    def __init__(self):
        self._directory = tempfile.TemporaryDirectory(prefix="weed-")
        home = Path(self._directory.name)
        login = {"accessKey": KEY, "secretKey": SECRET}
        user = {"name": "tests", "credentials": [login], "actions": ["Admin"]}
        (home / "s3.json").write_text(json.dumps({"identities": [user]}))
        names = [f"{s}.port{g}" for s in ("master", "volume", "filer", "s3") for g in ("", ".grpc")]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self._ports = list(ports.values())
        self.port = ports["s3.port"]
        options = ports | {
            "dir": home,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "master.electionTimeout": "500ms",
            "volume.max": 64,
            "filer.localSocket": home / "filer.sock",
            "s3": "true",
            "s3.config": home / "s3.json",
            "s3.localSocket": home / "s3.sock",
            "s3.port.iceberg": 0,
        }
        self._log = home / "weed.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                ["weed", "server", *(f"-{name}={value}" for name, value in options.items())],
                cwd=home,
                stdout=log,
                stderr=log,
            )
        self.client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(proxies={}, retries={"total_max_attempts": 1}),
        )

    def wait(self):
        def writable():
            assert self.process.poll() is None, self._log.read_text()[-3000:]
            with suppress(BotoCoreError, ClientError):
                self.client.create_bucket(Bucket=BUCKET)
            with suppress(BotoCoreError, ClientError):
                return self.put("ready", bytes(1 << 16))

        wait_for(writable, "SeaweedFS to start")

    def put(self, key, data):
        return self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def keys(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def get(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def close(self):
        self.process.kill()
        self.process.wait()
        self._directory.cleanup()
        for port in self._ports:  # no option moves these
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()


class Gate:
    """Passes connections on to a port. Shutting it cuts them, even in the middle of a request."""

    def __init__(self, target, listener=None):
        self._target = target
        self._listener = listener or socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.cut_at = None
        """Bytes at which a request ends early."""
        self._is_open = True
        self._connections = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def shut(self):
        self._is_open = False
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def open(self):
        self._is_open = True

    def close(self):
        self.shut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self._target)) as far:
            self._connections |= {near, far}
            if self._is_open:
                back = threading.Thread(target=_copy, args=[far, near], daemon=True)
                back.start()
                _copy(near, far, lambda data: self.cut_at and self.cut_at in data)
                back.join()
            self._connections -= {near, far}


def _copy(source, sink, is_cut=lambda data: False):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while (data := source.recv(1 << 16)) and not is_cut(data):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]

"""The `s3` fixture: moto's S3 server on loopback, which plain `s3://` URLs reach, also from subprocesses."""

import logging
import os
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Request:
    method: str
    path: str
    range: str | None
    sent: int
    """Bytes in the reply's body."""


class Store:
    """The server, as a WSGI layer in front of moto that notes requests and can refuse them."""

    def __init__(self, application):
        self._application = application
        self.url = ""
        """`s3://<bucket>`, new and empty for each test."""
        self.requests = []
        self.refuse = None
        """`refuse(request)` returns an HTTP status to fail with, or None to let the request through."""

    def upload(self, source, name=None):
        """Copy a local file or folder into the bucket, and return its URL."""
        import fsspec

        source = Path(source)
        url = f"{self.url}/{name or source.name}"
        for file in [source] if source.is_file() else filter(Path.is_file, source.rglob("*")):
            target = url if file == source else f"{url}/{file.relative_to(source).as_posix()}"
            fsspec.filesystem("s3").pipe_file(target, file.read_bytes())
        self.requests.clear()
        return url

    def __call__(self, environ, start_response):
        request = Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], environ.get("HTTP_RANGE"), 0)
        self.requests.append(request)
        if status := self.refuse and self.refuse(request):
            start_response(f"{status} Refused", [("Content-Length", "0"), ("Connection", "close")])
            return []
        body = b"".join(self._application(environ, start_response))
        request.sent = len(body)
        return [body]


@pytest.fixture(scope="session")
def _s3_server():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = Store(create_backend_app("s3"))
    server = make_server("127.0.0.1", 0, store, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    yield store, f"http://127.0.0.1:{server.server_port}"
    server.shutdown()


@pytest.fixture
def s3(_s3_server, monkeypatch):
    import fsspec

    store, endpoint = _s3_server
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"client_kwargs": {"endpoint_url": endpoint}})
    monkeypatch.setenv("FSSPEC_S3", f'{{"client_kwargs": {{"endpoint_url": "{endpoint}"}}}}')
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    store.url, store.refuse = f"s3://test-{uuid.uuid4().hex[:12]}", None
    fsspec.filesystem("s3").mkdir(store.url)
    store.requests.clear()
    yield store
    store.refuse = None
    fsspec.get_filesystem_class("s3").clear_instance_cache()

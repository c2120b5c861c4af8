"""An S3 server on loopback that counts requests and fails them on cue."""

import logging
import os
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO

#: Every AWS variable is dropped first, so a client can reach nothing but the given endpoint.
SEALED = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_MAX_ATTEMPTS": "1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
ERRORS = {403: "AccessDenied", 503: "ServiceUnavailable"}


def environment(port, keys=True):
    return {**SEALED, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", **(KEYS if keys else {})}


def use(variables):
    """Puts these in place of this process's AWS variables, and returns those."""
    ours = [name for name in os.environ if name.startswith("AWS_") or name in SEALED]
    before = {name: os.environ.pop(name) for name in ours}
    os.environ.update(variables)
    if s3fs := sys.modules.get("s3fs"):
        s3fs.S3FileSystem.clear_instance_cache()
    return before


@contextmanager
def using(variables):
    before = use(variables)
    try:
        yield
    finally:
        use(before)


@dataclass
class Failure:
    status: int
    #: Whether the request takes effect, and only its reply is lost.
    after: bool = False


@dataclass
class Request:
    number: int
    method: str
    path: str
    is_copy: bool


class Server:
    """Moto behind a WSGI wrapper. `rule` sees each `Request`, and returns a `Failure` or None."""

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._lock = create_backend_app("s3"), threading.Lock()
        self.backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._http = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.port = self._http.server_port
        self._thread = threading.Thread(target=self._http.serve_forever, args=(0.02,))
        self._thread.start()
        self.watch()

    def close(self):
        self._http.shutdown()
        self._thread.join()

    def watch(self, rule=lambda request: None):
        """Counts afresh."""
        self.rule, self.requests, self.bytes_sent = rule, [], 0

    def _answer(self, environ, start_response):
        return self._reply(environ)(environ, start_response)

    def _reply(self, environ):
        from werkzeug.wrappers import Response
        from werkzeug.wsgi import get_input_stream

        body = get_input_stream(environ).read()

        def apply():
            with self._lock:
                again = {**environ, "wsgi.input": BytesIO(body)}
                return Response.from_app(self._moto, again, buffered=True)

        method, is_copy = environ["REQUEST_METHOD"], "HTTP_X_AMZ_COPY_SOURCE" in environ
        with self._lock:
            request = Request(len(self.requests), method, environ["PATH_INFO"], is_copy)
            self.requests.append(request)
        failure = self.rule(request)
        reply = apply() if not failure or failure.after else None
        if failure:
            code = ERRORS[failure.status]
            text = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
            return Response(text, failure.status, content_type="application/xml")
        if method == "GET" and not environ["QUERY_STRING"]:
            with self._lock:
                self.bytes_sent += len(reply.get_data())
        return reply

    def objects(self):
        """What the bucket holds, without a request."""
        with self._lock:
            keys = self.backend.get_bucket("bucket").keys
            return {name: keys[name].value for name in keys}

    def put(self, objects):
        with self._lock:
            for name, data in objects.items():
                self.backend.put_object("bucket", name, data)

    def reset(self, objects=()):
        """Leaves one bucket, with these objects."""
        self.watch()
        for name in self.objects() if "bucket" in self.backend.buckets else ():
            self.backend.delete_object("bucket", name)
        if "bucket" not in self.backend.buckets:
            self.backend.create_bucket("bucket", "us-east-1")
        self.put(dict(objects))

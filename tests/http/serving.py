"""Servers on the loopback interface, and a client that needs only the standard library."""

import http.client
import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field

import pytest

from tests.faults.deployment import environment
from tests.support import wait_until


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes

    @property
    def result(self):
        assert self.status == 200, self.body
        return json.loads(self.body)["result"]

    def error(self, status=400):
        assert self.status == status, self.body
        return json.loads(self.body)["status"]["error"]


@dataclass
class Site:
    port: int
    headers: dict = field(default_factory=dict)
    tls: object = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def connect(self):
        if self.tls:
            return http.client.HTTPSConnection("127.0.0.1", self.port, context=self.tls)
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, line, body=None, headers=()):
        """Returns the connection, for `receive`."""
        data = json.dumps(body) if isinstance(body, dict) else body
        connection = self.connect()
        connection.request(*line.split(), data, self.headers | dict(headers))
        return connection

    def __call__(self, line, body=None, headers=()):
        return receive(self.send(line, body, headers))

    def create(self, name, size=2, distance="Euclid"):
        params = {"vectors": {"size": size, "distance": distance}}
        assert self(f"PUT /collections/{name}", params).result is True
        return Points(self, f"/collections/{name}/points")

    def at(self, name):
        return Points(self, f"/collections/{name}/points")

    def names(self):
        return [each["name"] for each in self("GET /collections").result["collections"]]

    def alias(self, alias, name):
        action = {"create_alias": {"alias_name": alias, "collection_name": name}}
        return self("POST /collections/aliases", {"actions": [action]})

    def metric(self, name):
        text = self("GET /metrics").body.decode()
        return sum(map(float, re.findall(rf"^mgknn_http_{name}.* (\S+)$", text, re.MULTILINE)))


@dataclass
class Points:
    site: Site
    path: str

    def post(self, route, **body):
        return self.site(f"POST {self.path}/{route}", body)

    def put(self, ids, vectors, payloads=None):
        batch = {"ids": [*ids], "vectors": vectors, "payloads": payloads}
        return self.site(f"PUT {self.path}", {"batch": batch})

    def nearest(self, query, **options):
        return [each["id"] for each in self.post("query", query=query, **options).result["points"]]

    def all(self, **options):
        return self.post("scroll", limit=10_000, **options).result["points"]

    def passing(self, *conditions):
        return [point["id"] for point in self.all(filter={"must": conditions})]


def receive(connection):
    with closing(connection):
        response = connection.getresponse()
        return Reply(response.status, dict(response.getheaders()), response.read())


@contextmanager
def in_thread(folder, scheduler=None, keys=(None, None), most_requests=64, largest_body=2**22):
    """A real server that costs no new process, and whose insides a test can reach."""
    for name in "httptools", "msgspec", "starlette", "uvicorn":
        pytest.importorskip(name)
    from mgknn.http import server
    from mgknn.http.api.application import application
    from mgknn.http.api.guards import Admission, Keys
    from mgknn.http.collections.places import Here, OnCluster
    from mgknn.http.collections.registry import Registry
    from mgknn.storage.folder import Folder

    root = Folder(str(folder))
    registry = Registry(OnCluster(root, "cpu", scheduler, 100) if scheduler else Here(root, "cpu"))
    served = application(registry, Keys(*keys), Admission(most_requests, largest_body), 100)
    running = server.configured(served, 100)
    with server.listen("127.0.0.1", 0, False, False) as listener:
        site = Site(listener.getsockname()[1], {"api-key": keys[0]} if keys[0] else {})
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        try:
            yield site
        finally:
            running.should_exit = True
            thread.join()


@contextmanager
def command(folder, *options, **variables):
    """``mgknn http`` itself. Gives its site and its process, which logs to ``folder.log``."""
    pytest.importorskip("uvicorn")
    log = folder.with_suffix(".log")
    line = [sys.executable, "-m", "mgknn", "http", folder, "--port", "0", *options]
    keyless = {"MGKNN_API_KEY": "", "MGKNN_READ_ONLY_API_KEY": ""}
    with log.open("w") as file:
        env = environment(folder.parent) | keyless | variables
        process = subprocess.Popen(line, env=env, stdout=file, stderr=file)

    def port():
        assert process.poll() is None, log.read_text()
        return re.search(r"Listening on \S+:(\d+)\n", log.read_text())

    try:
        yield Site(int(wait_until(port, 120)[1])), process
    finally:
        with suppress(ProcessLookupError):
            process.send_signal(signal.SIGKILL)
        process.wait()

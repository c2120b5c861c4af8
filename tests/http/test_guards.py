"""Keys, limits, deadlines and batches. Searches wait at a gate, so no test depends on a clock."""

import logging
import socket
import threading
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

import mgknn
from tests.http.serving import Site, in_thread, receive
from tests.support import wait_until

MOST, LARGEST = 12, 2**17


@pytest.fixture(scope="module")
def site(folder):
    with in_thread(folder, None, ("full-key", "read-key"), MOST, LARGEST) as site:
        yield site


@pytest.fixture
def gate(site, monkeypatch):
    """Searches wait until it is open, or they are cancelled, and then raise its `error`."""
    from mgknn.http.collections.view import View

    gate = SimpleNamespace(open=threading.Event(), sizes=[], cancelled=[], error=None)
    nearest = View.nearest

    def held(view, queries, *rest):
        gate.sizes.append(len(queries))
        wait_until(lambda: gate.open.is_set() or view.cancelled.is_set())
        try:
            if gate.error:
                raise gate.error
            return nearest(view, queries, *rest)
        except mgknn.DeadlineError:
            gate.cancelled.append(len(queries))
            raise

    monkeypatch.setattr(View, "nearest", held)
    yield gate
    gate.open.set()
    wait_for(site, 0)


def wait_for(site, n_requests):
    wait_until(lambda: site.metric("requests_in_flight") == n_requests)


def ask(points, query, **options):
    return points.site.send(f"POST {points.path}/query", {"query": query, "limit": 1, **options})


def test_keys(site, points, caplog):
    caplog.set_level(logging.INFO, "mgknn.http")
    count, delete = f"POST {points.path}/count", f"POST {points.path}/delete"
    for headers, statuses in [
        ({}, (401, 401)),
        ({"api-key": "full-ke"}, (401, 401)),
        ({"api-key": "é"}, (401, 401)),
        ({"Authorization": "Basic full-key"}, (401, 401)),
        ({"api-key": "read-key"}, (200, 403)),
        ({"Authorization": "Bearer read-key"}, (200, 403)),
        ({"Authorization": "Bearer full-key"}, (200, 200)),
    ]:
        visitor = Site(site.port, headers)
        assert (visitor(count).status, visitor(delete, {"points": [9]}).status) == statuses
    stranger = Site(site.port)
    assert [stranger(f"GET /{p}").status for p in ("", "livez", "metrics", "x")] == [
        200,
        200,
        401,
        401,
    ]
    assert points.put([5], [[0, 0]], [{"secret": "secret"}]).result
    assert points.put(["secret"], [[0, 0]]).error()
    wait_until(
        lambda: f"PUT /collections/{{name}}/points '{points.path.split('/')[2]}' 400" in caplog.text
    )
    assert all(f"' {status} " in caplog.text for status in (200, 401, 403))
    assert not any(word in caplog.text for word in ("secret", "-key"))


def test_only_the_writing_routes_are_closed_to_the_reading_key(site, points):
    from mgknn.http.api.application import routes

    reader = Site(site.port, {"api-key": "read-key"})
    refused = {r.handler.__name__ for r in routes if reader(f"{r.method} {r.path}").status == 403}
    verbs = "create", "update", "upsert", "delete", "set", "overwrite", "clear"
    assert refused == {r.handler.__name__ for r in routes if r.handler.__name__.startswith(verbs)}


def test_with_no_key_a_web_page_is_refused(tmp_path):
    with in_thread(tmp_path) as site:
        assert site("GET /collections", headers={"Origin": "https://a.example"}).status == 403
        for host, status in ("localhost.example", 403), ("localhost:1", 200), ("[::1]", 200):
            assert site("GET /collections", headers={"Host": host}).status == status


def test_queries_that_wait_are_searched_together(site, points, gate):
    first = ask(points, [0, 0])
    wait_until(lambda: gate.sizes)
    others = [ask(points, [x, 0], with_payload=x == 1) for x in (2, 1, 0)] + [ask(points, 2)]
    wait_for(site, 5)
    gate.open.set()
    hits = [receive(each).result["points"][0] for each in (first, *others)]
    assert [(hit["id"], bool(hit["payload"])) for hit in hits] == [
        (0, False), (2, False), (1, True), (0, False), (1, False)
    ]  # fmt: skip
    assert gate.sizes == [1, 4]


def test_a_bad_query_or_a_client_that_leaves_spoils_no_other(site, points, gate):
    first = ask(points, [0, 0])
    wait_until(lambda: gate.sizes)
    asked = [ask(points, query) for query in ([2, 0], [1], 99, [1, 0], [0, 0])]
    wait_for(site, 6)
    asked.pop().close()
    wait_for(site, 5)
    gate.open.set()
    assert [receive(each).status for each in (first, *asked)] == [200, 200, 400, 404, 200]
    assert sum(gate.sizes) == 3


@pytest.mark.parametrize("route", ["query", "query/batch"])
def test_a_client_that_hangs_up_cancels_its_search(site, points, gate, route):
    body = {"query": [0, 0]} if route == "query" else {"searches": [{"query": [0, 0]}]}
    connection = site.send(f"POST {points.path}/{route}", body)
    wait_until(lambda: gate.sizes)
    connection.close()
    wait_until(lambda: gate.cancelled)


def test_faults_and_deadlines(site, points, gate):
    assert "0.05 s" in site(f"POST {points.path}/query?timeout=0.05", {"query": 0}).error(504)
    wait_until(lambda: len(gate.cancelled) == len(gate.sizes))
    gate.open.set()
    for gate.error, status in [
        (mgknn.DataLostError("gone"), 503),
        (mgknn.DeadlineError("late"), 504),
        (KeyError("a fault of ours"), 500),
    ]:
        assert "ours" not in receive(ask(points, [0, 0])).error(status)
    slow = site.send(f"POST {points.path}/count?timeout=0.05", None, {"Content-Length": "2"})
    assert receive(slow).error(408)


def test_too_many_requests(site, points, gate):
    asked = [ask(points, [0, 0]) for _ in range(MOST)]
    wait_for(site, MOST)
    reply = points.post("count")
    assert (reply.status, reply.headers["retry-after"]) == (429, "1")
    assert site("GET /livez").status == 200
    gate.open.set()
    assert {receive(each).status for each in asked} == {200}


def test_too_many_bytes(site, points, gate):
    line, padded = f"POST {points.path}/query", b'{"query": [0, 0]}'.ljust(LARGEST)
    # It is refused on its word, before any of it is sent.
    assert "131,072" in site(line, None, {"Content-Length": str(2**40)}).error(413)
    assert site(line, iter([padded, b" "])).error(413)
    before = site.metric('requests_total.*query",status="429"')
    asked = [site.send(line, padded) for _ in range(10)]
    wait_until(lambda: site.metric('requests_total.*query",status="429"') > before)
    assert points.post("count").result
    gate.open.set()
    assert {receive(each).status for each in asked} == {200, 429}


def test_headers_do_not_grow_without_end(site):
    with socket.create_connection(("127.0.0.1", site.port), 60) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nlong: ".ljust(2**16 + 1, b"x"))
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_a_connection_that_sends_no_whole_headers_is_closed(site, monkeypatch):
    monkeypatch.setattr("mgknn.http.server._IDLE_SECONDS", 0.05)
    for sent in b"", b"GET / HT":
        with socket.create_connection(("127.0.0.1", site.port), 60) as connection:
            connection.sendall(sent)
            with suppress(ConnectionResetError):
                assert connection.recv(100) == b""


def test_a_stray_byte_does_not_keep_a_connection_open(site, monkeypatch):
    with closing(site.connect()) as connection:
        connection.request("GET", "/livez")
        connection.getresponse().read()
        monkeypatch.setattr("mgknn.http.server._IDLE_SECONDS", 0.3)
        connection.request("GET", "/livez")
        connection.getresponse().read()
        with suppress(ConnectionError):
            connection.send(b"\r\n")
            assert connection.sock.recv(100) == b""


def test_the_replies_of_one_batch_are_bounded_together(site, points, gate, monkeypatch):
    monkeypatch.setattr("mgknn.http.limits.PAYLOAD_BYTES", 10)
    first = ask(points, [0, 0])
    wait_until(lambda: gate.sizes)
    others = [ask(points, [0, 0], with_payload=True) for _ in range(4)]
    wait_for(site, 5)
    gate.open.set()
    assert sorted(receive(each).status for each in (first, *others)) == [200, 200, 429, 429, 429]


def test_a_reply_that_is_not_read_keeps_its_place(site, points):
    assert points.put([0], [[0, 0]], [{"long": "x" * 100_000}]).result
    asked = {"searches": [{"query": [0, 0], "limit": 1, "with_payload": True}] * 400}
    unread = site.send(f"POST {points.path}/query/batch", asked)
    with closing(unread), unread.getresponse() as response:
        assert points.post("scroll").error(429)
        assert points.post("count").result
        assert len(response.read()) > 400 * 100_000
    wait_for(site, 0)
    assert points.post("scroll").result

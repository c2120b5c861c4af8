"""What the clients of Qdrant do not show: exact bytes, older and further routes, and refusals."""

import json
import re
import shlex
import uuid
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pytest

import mgknn
from tests.faults.deployment import ROOT
from tests.http.serving import in_thread

ODD = r'{"z": 1.10, "a.b": {"\"": [1e999, -0, 123456789012345678901234567890]}, "": "é\u0000"}'


def test_a_payload_comes_back_as_it_was_sent(site, points):
    body = f'{{"points": [{{"id": 7, "vector": [\n 7E0 ,\r\n-0\n ], "payload": {ODD}}}]}}'
    assert site(f"PUT {points.path}", body.encode()).result["status"] == "completed"
    assert ODD.encode() in site(f"GET {points.path}/7").body
    assert points.post("payload", points=[7], payload={"new": 2.0}).result
    edited = ODD.replace(" ", "")[:-1] + ',"new":2.0}'
    assert edited.encode() in points.post("query", query=[7, 0], with_payload=True).body
    assert points.passing({"key": '""', "match": {"value": "é\0"}}) == [7]


def test_any_number_of_keys_takes_few_columns(tmp_path):
    with in_thread(tmp_path) as site:
        points, long = site.create("c"), "k" * 500
        for start in 0, 400:
            ids = range(start, start + 400)
            payloads = [
                {"by": {f"user-{n}": n}, long: [{long: n}], f"from-{start}": 1} for n in ids
            ]
            assert points.put(ids, [[0, 0]] * 400, payloads).result
        for n in 0, 799:
            assert points.passing({"key": f"by.user-{n}", "range": {"gte": n}}) == [n]
            assert points.passing({"key": f"{long}[].{long}", "match": {"value": n}}) == [n]
    (folder,) = (tmp_path / "collections").iterdir()
    with mgknn.load(folder, device="cpu") as index:
        names = index.get([f"{0:020}"]).column_names
    assert len(names) < 80
    assert "integer.from-400" in names


def test_changes_to_one_payload_are_not_lost(points):
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda n: points.post("payload", points=[1], payload={n: n}), range(16))
        assert all(reply.result for reply in replies)
    assert len(points.all()[1]["payload"]) == 17
    assert "1 of the points" in points.post("payload/clear", points=[1, 99]).error(404)
    assert points.all()[1]["payload"] == {}


def test_the_older_search(site, points):
    (hit,) = points.post("search", vector=[5, 4], limit=1, with_payload=True).result
    assert (hit["id"], hit["score"], hit["payload"]) == (2, 5, {"n": 2})
    named = {"vector": {"name": "", "vector": [0, 0]}, "limit": 2, "offset": 1}
    (hits,) = points.post("search/batch", searches=[named]).result
    assert [hit["id"] for hit in hits] == [1, 2]


def stream(column, **options):
    table, sink = pa.table({"vector": column}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=7)
    return sink.getvalue().to_pybytes()


def test_arrow_gives_what_json_gives(site, name):
    rng, points = np.random.default_rng(0), site.create(name, 8, "Cosine")
    ids = [*range(20), *(str(uuid.UUID(int=n)) for n in range(20))]
    assert points.put(ids, rng.normal(size=(40, 8)).tolist(), [{"n": n} for n in range(40)]).result
    queries = rng.normal(size=(20, 8)).tolist()
    for kind, only in [
        (pa.list_(pa.float32(), 8), {}),
        (pa.list_(pa.float64()), {"must": {"key": "n", "range": {"gt": 18, "lt": 22}}}),
        (pa.large_list(pa.float32()), {"must": {"has_id": []}}),
    ]:
        url = (
            f"{points.path}/query/arrow?limit=5&with_payload=true&filter={quote(json.dumps(only))}"
        )
        table = pa.ipc.open_stream(
            site(f"POST {url}", stream(pa.array(queries, kind))).body
        ).read_all()
        searches = [{"query": q, "limit": 5, "filter": only, "with_payload": True} for q in queries]
        assert [
            (row["query"], row["uuid"] or row["id"], row["score"], json.loads(row["payload"]))
            for row in table.to_pylist()
        ] == [
            (n, hit["id"], hit["score"], hit["payload"])
            for n, found in enumerate(points.post("query/batch", searches=searches).result)
            for hit in found["points"]
        ]


def test_an_empty_collection(site, name):
    points, query = site.create(name), stream(pa.array([[1.0, 2.0]]))
    reply = site(f"POST {points.path}/query/arrow?with_payload=true", query)
    assert pa.ipc.open_stream(reply.body).read_all().shape == (0, 5)
    assert points.put([], []).result
    assert points.post("delete", points=[1]).result
    assert points.post("payload", filter={}, payload={"a": 1}).result
    assert points.post("payload", points=[1], payload={"a": 1}).error(404)
    assert points.all(offset=1) == []


def test_bad_arrow_is_refused(site, points):
    good = stream(pa.array([[1.0, 2.0]] * 500))
    for body, cause in [
        (b"", "not an Arrow IPC stream"),
        (b"not arrow", "not an Arrow IPC stream"),
        (good[:-30], "not an Arrow IPC stream"),
        (stream(pa.array([[1.0, 2.0]]), compression="zstd"), "Compression"),
        (stream(pa.array(["a"])), "lists of floats"),
        (stream(pa.array([[1.0, 2.0], [1.0]])), "dimension"),
        (stream(pa.array([[1.0, 2.0], None])), "dimension"),
        (stream(pa.array([[1.0, None]])), "finite"),
    ]:
        assert cause in site(f"POST {points.path}/query/arrow", body).error()
    assert "limit is" in site(f"POST {points.path}/query/arrow?limit=10000", good).error()


def nested(depth, wrap, inner):
    return inner if depth == 0 else nested(depth - 1, wrap, wrap(inner))


def test_what_is_lacking_or_wrong_is_named(site, points):
    at, point, params = points.path, {"id": 9, "vector": [0, 0]}, {"size": 2, "distance": "Dot"}
    queries = {
        "prefetch": {"prefetch": {"query": [0, 0]}},
        "fusion": {"query": {"fusion": "rrf"}},
        "recommend": {"query": {"recommend": {"positive": [1]}}},
        "indices": {"query": {"nearest": [0, 0], "indices": [1]}},
        "shard_key": {"shard_key": 0},
        "lookup_from": {"lookup_from": {"collection": "other"}},
        "'other'": {"query": [0, 0], "using": "other"},
        "expected dim: 2, got 1": {"query": [0]},
        "range of float32": {"query": [1e39, 0]},
        "limit": {"limit": 10_001},
        "offset and limit": {"limit": 10_000, "offset": 1},
        "UUID": {"query": "apple"},
    }
    conditions = {
        "geo_radius": {"key": "a", "geo_radius": {"radius": 1}},
        "nested": {"nested": {"key": "a", "filter": {}}},
        "text": {"key": "a", "match": {"text": ""}},
        "prefix": {"key": "a", "match": {"prefix": "a"}},
        "values_count": {"key": "a", "values_count": {"gt": 1}},
        "array index": {"key": "a[0]", "match": {"value": 1}},
        "payload key": {"key": "a b", "match": {"value": 1}},
        "exactly one of match": {"key": "a"},
        "exactly one of value": {"key": "a", "match": {}},
        "times such as": {"key": "a", "range": {"gt": "soon"}},
        "64 bits": {"key": "a", "match": {"value": 2**63}},
        "levels in a filter": nested(65, lambda inner: {"must": [inner]}, {}),
        "conditions": {"must": [{}] * 1001},
        "objects and arrays": {"must": [{}] * 2**18},
    }
    upserts = {
        "update_mode": {"points": [point], "update_mode": "insert_only"},
        "update_filter": {"points": [point], "update_filter": {"must": []}},
        "multivectors": {"points": [point, {"id": 8, "vector": [[0, 0]]}]},
        "list of numbers": {"points": [point, {"id": 8, "vector": [0, "1"]}]},
        "sparse": {"points": [{"id": 8, "vector": {"indices": [1], "values": [1]}}]},
        "got 0": {"points": [point, {"id": 8, "vector": []}]},
        "without a vector": {"points": [point, {"id": 8, "vector": {}}]},
        "float32": {"points": [point, {"id": 8, "vector": [1e39, 0]}]},
        "unsigned": {"points": [point, {**point, "id": -1}]},
        "JSON object": {"points": [{**point, "payload": []}]},
        "levels in a payload": {
            "points": [{**point, "payload": nested(65, lambda v: {"a": v}, 0)}]
        },
        "nested too deeply": '{"points": [{"payload": ' + "[" * 100_000,
        "as many ids": {"batch": {"ids": [8, 9], "vectors": [[0, 0]]}},
        "10000": {"points": [point] * 10_001},
        "invalid": "{",
    }
    collections = {
        "Several vectors": {"vectors": {"a": params, "b": params}},
        "sparse_vectors": {"vectors": params, "sparse_vectors": {"words": {}}},
        "datatype": {"vectors": {**params, "datatype": "uint8"}},
        "distance": {"vectors": {**params, "distance": "Hamming"}},
    }
    for line, cases in {
        f"POST {at}/query": queries | {c: {"filter": {"must": f}} for c, f in conditions.items()},
        f"PUT {at}": upserts,
        "PUT /collections/new": collections,
        f"POST {at}/query/batch": {"1000": {"searches": [{}] * 1001}},
        f"POST {at}/search/batch": {
            "in a reply": {"searches": [{"vector": [0, 0], "limit": 9999}] * 11}
        },
        f"PATCH {at.removesuffix('/points')}": {"size": {"vectors": {"": params}}},
        f"POST {at}/scroll": {"order_by": {"order_by": "n"}},
        f"POST {at}/delete": {"points and filter": {}},
        f"POST {at}/count?sample=1": {"sample": {}},
        f"POST {at}/query/groups": {"groups is not supported": {}},
        "POST /snapshots": {"snapshots is not supported": None},
    }.items():
        for cause, body in cases.items():
            assert cause in site(line, body).error(), cause
    assert len(points.all()) == 3
    assert "new" not in site.names()
    assert points.nearest([0, 0], prefetch=[], shard_key=None, limit=1) == [0]
    assert "no point" in points.post("query", query=99).error(404)
    assert "no point" in site(f"GET {at}/99").error(404)
    assert "no collection" in site.at("absent").post("count").error(404)


def test_a_null_neither_selects_every_point_nor_wipes_a_payload(site, points):
    for condition in {"has_id": None}, {"nested": {}}, {"key": None, "match": None}:
        assert "tests nothing" in points.post("delete", filter={"must": [condition]}).error()
    assert "object" in site(f"PUT {points.path}/payload", {"points": [1], "payload": None}).error()
    assert points.passing({"key": "n", "match": None, "range": {"gt": 0}}) == [1, 2]


def test_a_reply_and_a_change_are_bounded(points, monkeypatch):
    monkeypatch.setattr("mgknn.http.limits.PAYLOAD_BYTES", 20)
    assert "in a reply" in points.post("scroll").error()
    assert "added" in points.post("payload", filter={}, payload={"a": 1}).error()
    monkeypatch.setattr("mgknn.http.limits.ADDED_VALUES", 3)
    assert "values added" in points.post("payload", points=[0], payload={"a": [1, 2]}).error()
    assert [point["payload"] for point in points.all(filter={"has_id": [0]})] == [{"n": 0}]


def test_a_name_stays_a_name(site, folder):
    before = set(folder.parent.iterdir())
    for name in "..", "~", "catalog", "é %2F $(x)":
        assert site.create(quote(name)).put([1], [[0, 0]]).result
        assert name in site.names()
        params = {"vectors": {"size": 1, "distance": "Dot"}}
        assert "exists" in site(f"PUT /collections/{quote(name)}", params).error(409)
        n_folders = len([*(folder / "collections").iterdir()])
        assert site(f"DELETE /collections/{quote(name)}").result is True
        assert len([*(folder / "collections").iterdir()]) == n_folders - 1
    for name in "..%2F..%2Fout", "a%00", "a%5Cb", "s3:", "a" * 256:
        assert site(f"PUT /collections/{name}", params).status == 400
    assert set(folder.parent.iterdir()) <= {*before, folder}


def test_the_service_describes_itself(site, points):
    assert {site(f"GET /{path}").status for path in ("", "healthz", "livez", "docs")} == {200}
    described = json.loads(site("GET /openapi.json").body)
    body = described["paths"]["/collections/{name}/points/query"]["post"]["requestBody"]
    schema = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    assert "score_threshold" in described["components"]["schemas"][schema]["properties"]
    assert site.metric('requests_total.*route="PUT /collections/{name}/points",status="200"') > 0


@pytest.mark.parametrize("page", ["README.md", "docs/http.md"])
def test_the_examples(page, tmp_path):
    commands = re.findall(r"^curl [^']*'[^']*'", (ROOT / page).read_text("utf-8"), re.MULTILINE)
    with in_thread(tmp_path) as site:
        for line in commands:
            words = shlex.split(line.replace("\\\n", ""))
            method = words[words.index("-X") + 1] if "-X" in words else "POST"
            (path,) = (word.partition(":6333")[2] for word in words if ":6333" in word)
            assert site(f"{method} {path}", words[words.index("--json") + 1]).result
    assert commands

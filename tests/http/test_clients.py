"""Qdrant's own client, with its in-memory mode as the reference, and LangChain on top of it."""

import random
import uuid
import warnings
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from tests.http import generating
from tests.http.generating import IDS

WIDTH = 4


@pytest.fixture(scope="module")
def qdrant():
    """Imported here, so that only the process that runs this file pays for it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("qdrant_client")


@pytest.fixture(scope="module")
def client(qdrant, site):
    with closing(qdrant.QdrantClient(url=site.url, timeout=100)) as client:
        yield client


def plain(result, rough):
    """`rough` is applied to what float32 may have rounded."""
    if hasattr(result, "model_dump"):
        result = result.model_dump()
    if isinstance(result, list | tuple):
        return [plain(each, rough) for each in result]
    if not isinstance(result, dict):
        return result
    # A payload is compared as text, in which 1, 1.0 and True differ.
    made = {"payload": repr, "score": rough, "points": lambda points: plain(points, rough)}
    made["vector"] = lambda v: {k: rough(v[k]) for k in v} if isinstance(v, dict) else rough(v)
    return {key: made.get(key, str)(value) for key, value in result.items()}


class Twins:
    """Makes each call on the server and on the reference, and compares what they return."""

    def __init__(self, qdrant, client, name, distance, vector, seed):
        self.models, self.name, self.vector = qdrant.models, name, vector
        self.clients, self.rng = (client, qdrant.QdrantClient(":memory:")), random.Random(seed)
        params = self.models.VectorParams(size=WIDTH, distance=distance)
        self.both("create_collection", {vector: params} if vector else params)

    def both(self, method, *arguments, **keywords):
        ours, theirs = (getattr(c, method)(self.name, *arguments, **keywords) for c in self.clients)
        wanted = plain(theirs, partial(pytest.approx, abs=1e-4))
        assert plain(ours, lambda same: same) == wanted, (method, arguments, keywords)
        return theirs

    def numbers(self):
        return [self.rng.gauss(0, 1) for _ in range(WIDTH)]

    def filter(self):
        return self.models.Filter(**generating.filtering(self.rng))

    def present(self, count):
        ids = [point.id for point in self.clients[1].scroll(self.name, limit=100)[0]]
        return self.rng.sample(ids, min(count, len(ids)))

    def selection(self):
        return self.rng.choice([self.present(4), None]) or self.filter()

    def shown(self):
        keys = self.rng.sample([*generating.PATHS, "a[0]"], 3)
        exclude = self.models.PayloadSelectorExclude(exclude=keys)
        return {
            "with_payload": self.rng.choice([True, False, keys, exclude]),
            "with_vectors": self.rng.choice([True, False, [self.vector]]),
        }

    def upsert(self, count=8):
        ids = [
            i.replace("-", "") if isinstance(i, str) else i for i in self.rng.choices(IDS, k=count)
        ]
        vectors, payloads = (
            [self.numbers() for _ in ids],
            [generating.payload(self.rng) for _ in ids],
        )
        if self.rng.random() < 0.5:
            vectors = {self.vector: vectors} if self.vector else vectors
            points = self.models.Batch(ids=ids, vectors=vectors, payloads=payloads)
        else:
            points = [
                self.models.PointStruct(id=i, vector={self.vector: v}, payload=p)
                for i, v, p in zip(ids, vectors, payloads, strict=True)
            ]
        self.both("upsert", points)

    def write(self):
        rng, payload = self.rng, generating.payload(self.rng)
        keys = [*generating.PATHS, "a[0]", "a[1].b"]
        method, *arguments = rng.choice(
            [
                ("delete", self.present(2) or [0]),
                ("delete", self.models.Filter(must=[self.filter(), self.filter()])),
                ("set_payload", payload, self.selection()),
                ("set_payload", payload, self.selection(), rng.choice(keys)),
                ("overwrite_payload", payload, self.selection()),
                ("delete_payload", rng.sample(keys, 2), self.selection()),
                ("clear_payload", self.present(1) or self.filter()),
            ]
        )
        self.both(method, *arguments)

    def query(self):
        rng, models = self.rng, self.models
        query = rng.choice([self.numbers(), self.numbers(), *self.present(1)])
        if rng.random() < 0.3:
            mmr = models.Mmr(
                diversity=rng.choice([None, 0.8]), candidates_limit=rng.choice([None, 12])
            )
            query = models.NearestQuery(nearest=self.numbers(), mmr=mmr)
        query = None if rng.random() < 0.1 else query
        return {
            "query": query,
            "using": self.vector or None,
            "limit": rng.choice([1, 5, 40]),
            "offset": rng.choice([0, 0, 2]),
            "score_threshold": None if query is None else rng.choice([None, None, 0.3, 2.5]),
        }

    def read(self):
        rng, maybe = self.rng, lambda: self.rng.choice([None, self.filter()])
        self.both("scroll", limit=100)
        self.both("scroll", maybe(), 5, offset=rng.choice(IDS), **self.shown())
        self.both("retrieve", rng.choices(IDS, k=5), **self.shown())
        self.both("count", maybe())
        self.both("query_points", query_filter=maybe(), **self.query(), **self.shown())
        requests = [
            self.models.QueryRequest(filter=maybe(), with_payload=True, **self.query())
            for _ in range(3)
        ]
        self.both("query_batch_points", requests)


@pytest.mark.parametrize(
    ("distance", "vector"), [("Cosine", ""), ("Dot", "text"), ("Euclid", ""), ("Manhattan", "v")]
)
def test_random_operations(qdrant, client, name, distance, vector):
    twins = Twins(qdrant, client, name, distance, vector, seed=distance)
    twins.read()
    for _ in range(8):
        twins.upsert()
        twins.write()
        twins.write()
        twins.read()


@pytest.mark.parametrize("columns", [1000, 6, 0], ids=["own columns", "mixed", "shared column"])
def test_random_filters(qdrant, client, name, columns, monkeypatch):
    monkeypatch.setattr("mgknn.http.payloads.derived.OPEN_COLUMNS", columns)
    twins = Twins(qdrant, client, name, "Dot", "", seed=columns)
    sizes = set()
    for _ in range(3):
        twins.upsert(20)
        for _ in range(50):
            alone = twins.models.Filter(must=[generating.condition(twins.rng)])
            sizes.add(len(twins.both("scroll", alone, 100, with_payload=False)[0]))
    assert len(sizes) > 10


def test_collections_and_aliases(qdrant, client, name):
    m, params = qdrant.models, {"size": 3, "distance": "Cosine", "on_disk": True}
    assert not client.collection_exists(name)
    assert client.create_collection(
        name,
        m.VectorParams(**params, hnsw_config=m.HnswConfigDiff(m=32)),
        shard_number=4,
        quantization_config=m.BinaryQuantization(binary=m.BinaryQuantizationConfig()),
    )
    assert client.update_collection(
        name, optimizers_config=m.OptimizersConfigDiff(indexing_threshold=0)
    )
    client.create_payload_index(name, "a.b", "keyword")
    client.delete_payload_index(name, "a.b")
    client.upload_collection(name, np.eye(3), ids=[5, 6, 7])
    info = client.get_collection(name)
    assert (info.points_count, info.config.params.vectors.size) == (3, 3)
    assert name in [each.name for each in client.get_collections().collections]

    create = m.CreateAliasOperation(
        create_alias=m.CreateAlias(collection_name=name, alias_name="old")
    )
    rename = m.RenameAliasOperation(
        rename_alias=m.RenameAlias(old_alias_name="old", new_alias_name="new")
    )
    client.update_collection_aliases([create, rename])
    with pytest.raises(qdrant.http.exceptions.UnexpectedResponse, match="404"):
        client.update_collection_aliases([create, rename, rename])
    assert [each.alias_name for each in client.get_collection_aliases(name).aliases] == ["new"]
    exact = m.SearchParams(hnsw_ef=1, exact=False)
    assert client.query_points("new", [0, 1, 0], limit=1, search_params=exact).points[0].id == 6

    assert client.delete_collection(name)
    assert not client.delete_collection(name)
    assert not client.get_aliases().aliases


def test_langchain(qdrant, site, name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        langchain = pytest.importorskip("langchain_qdrant")
    from langchain_core.embeddings import DeterministicFakeEmbedding

    texts, m = [f"text {n}" for n in range(30)], qdrant.models
    ids = [uuid.UUID(int=n).hex for n in range(30)]
    sources = [{"source": f"file {n % 3}"} for n in range(30)]
    only = m.Filter(
        must=[m.FieldCondition(key="metadata.source", match=m.MatchValue(value="file 1"))]
    )

    def answers(**where):
        store = langchain.QdrantVectorStore.from_texts(
            texts, DeterministicFakeEmbedding(size=8), sources, ids, collection_name=name, **where
        )
        with closing(store.client):
            # Over an existing collection, it checks the vector's name, size and distance.
            store = langchain.QdrantVectorStore(store.client, name, store.embeddings)
            store.delete(ids[:2])
            found = [
                store.similarity_search("text 4", filter=only),
                store.max_marginal_relevance_search("no such text", fetch_k=10),
                store.get_by_ids(ids[:4]),
            ]
        return [[(each.page_content, each.metadata) for each in some] for some in found]

    assert (ours := answers(url=site.url)) == answers(location=":memory:")
    assert ours[0][0][0] == "text 4"

"""The JSON that requests hold. An unknown field is an error, so that none is silently ignored."""

from __future__ import annotations

import functools
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, cast

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, convert, field, json, structs

from mgknn.http import limits

T = TypeVar("T")


class Lacking:
    """A field for a feature that we lack. Clients send some of them empty, which is harmless."""


def _decode_lacking(_: type, value: object) -> Lacking:
    if value is False or value in ([], {}):
        return Lacking()
    raise ValueError("mgknn lacks this feature")


_decoder: Any = functools.cache(functools.partial(json.Decoder, dec_hook=_decode_lacking))


def decode(text: bytes, kind: type[T]) -> T:
    if kind is not Upsert:  # Its payloads stay text. Any other object takes 50 times its bytes.
        limits.check(text.count(b"{") + text.count(b"["), limits.BRACKETS, "objects and arrays")
    try:
        return cast(T, _decoder(kind).decode(text))
    except RecursionError:
        raise limits.Rejection(
            f"The JSON is nested too deeply: {limits.DEPTH} levels are allowed."
        ) from None
    except ValueError as error:
        raise limits.Rejection(f"The JSON is invalid or not supported: {error}") from None


def converted(value: object, kind: type[T], what: str, strict: bool = True) -> T:
    try:
        return convert(value, kind, strict=strict, dec_hook=_decode_lacking)
    except ValueError as error:
        raise limits.Rejection(f"{what} is invalid or not supported: {error}") from None


#: A field that tunes only an approximate index, or where its parts are kept.
Tuning: TypeAlias = Annotated[Any, Meta(description="Accepted, and changes nothing.")]
Absent: TypeAlias = UnsetType | None
Id: TypeAlias = int | str
Ids: TypeAlias = Annotated[list[Id], Meta(max_length=limits.POINTS)]
Keys: TypeAlias = Annotated[list[str], Meta(max_length=limits.KEYS)]
Limit: TypeAlias = Annotated[int, Meta(ge=1, le=limits.POINTS)]
Offset: TypeAlias = Annotated[int, Meta(ge=0, le=limits.POINTS)]
Distance: TypeAlias = Literal["Cosine", "Dot", "Euclid", "Manhattan"]
#: JSON that is decoded later, or never.
Payload: TypeAlias = Annotated[Raw, Meta(description="Any JSON object.")]
Vector: TypeAlias = Annotated[Raw, Meta(description="A list of numbers, or {name: that list}.")]


class Model(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Options(Model):
    """The query string. Every write waits, and every read sees all the writes before it."""

    timeout: Annotated[float, Meta(gt=0, description="Seconds, up to the server's own.")] | None = (
        None
    )
    wait: Tuning = None
    ordering: Tuning = None
    consistency: Tuning = None
    anonymize: Tuning = None


class ArrowOptions(Options):
    limit: Limit = 10
    filter: Annotated[str, Meta(description="A filter, as JSON.")] | None = None
    with_payload: bool = False


class Match(Model):
    value: bool | int | str | None = None
    any: list[Id] | None = None
    except_: list[Id] | None = field(default=None, name="except")
    text: Lacking | None = None
    text_any: Lacking | None = None
    phrase: Lacking | None = None


class Range(Model):
    gt: int | float | str | None = None
    gte: int | float | str | None = None
    lt: int | float | str | None = None
    lte: int | float | str | None = None


class Key(Model):
    key: str


class Filter(Model):
    """A filter, or one of its conditions."""

    must: list[Filter] | Filter | None = None
    should: list[Filter] | Filter | None = None
    must_not: list[Filter] | Filter | None = None
    min_should: Lacking | None = None
    # A condition whose fields are all null must not pass for an empty filter, which holds always.
    key: str | Absent = UNSET
    match: Match | Absent = UNSET
    range: Range | Absent = UNSET
    is_empty: Key | bool | Absent = UNSET
    is_null: Key | bool | Absent = UNSET
    has_id: list[Id] | Absent = UNSET
    nested: Lacking | Absent = UNSET
    has_vector: Lacking | Absent = UNSET
    values_count: Lacking | Absent = UNSET
    geo_bounding_box: Lacking | Absent = UNSET
    geo_radius: Lacking | Absent = UNSET
    geo_polygon: Lacking | Absent = UNSET

    @property
    def is_condition(self) -> bool:
        return any(each is not UNSET for each in structs.astuple(self)[4:])


class VectorSettings(Model):
    hnsw_config: Tuning = None
    quantization_config: Tuning = None
    on_disk: Tuning = None
    memory: Tuning = None


class VectorParams(VectorSettings, kw_only=True):
    size: Annotated[int, Meta(ge=1, le=limits.WIDTH)]
    distance: Distance
    datatype: Literal["float32"] | None = None
    multivector_config: Lacking | None = None


class CollectionSettings(Model):
    params: Tuning = None
    hnsw_config: Tuning = None
    optimizers_config: Tuning = None
    quantization_config: Tuning = None
    rescoring_strategy: Tuning = None
    sparse_vectors: Lacking | None = None
    strict_mode_config: Lacking | None = None
    metadata: Lacking | None = None


class UpdateCollection(CollectionSettings):
    vectors: dict[str, VectorSettings] | None = None


class CreateCollection(CollectionSettings, kw_only=True):
    vectors: Annotated[dict[str, Any], Meta(description="{size, distance}, or {name: that}.")]
    shard_number: Tuning = None
    replication_factor: Tuning = None
    write_consistency_factor: Tuning = None
    on_disk_payload: Tuning = None
    payload: Tuning = None
    id_tracker: Tuning = None
    wal_config: Tuning = None
    sharding_method: Literal["auto"] | None = None
    init_from: Lacking | None = None


class CreateIndex(Model):
    field_name: str
    field_schema: Tuning = None


class DeleteAlias(Model):
    alias_name: str


class CreateAlias(DeleteAlias):
    collection_name: str


class RenameAlias(Model):
    old_alias_name: str
    new_alias_name: str


class AliasAction(Model):
    create_alias: CreateAlias | None = None
    delete_alias: DeleteAlias | None = None
    rename_alias: RenameAlias | None = None


class ChangeAliases(Model):
    actions: Annotated[list[AliasAction], Meta(max_length=limits.NAMES)]


class Sharded(Model, kw_only=True):
    shard_key: Lacking | None = None


class Point(Model):
    id: Id
    vector: Vector
    payload: Payload = field(default_factory=lambda: Raw(b"null"))


class Batch(Model):
    ids: Ids
    vectors: Annotated[list[Vector], Meta(max_length=limits.POINTS)] | dict[str, list[Vector]]
    payloads: list[Payload] | None = None


class Upsert(Sharded):
    points: Annotated[list[Point], Meta(max_length=limits.POINTS)] | None = None
    batch: Batch | None = None
    update_mode: Literal["upsert"] | None = None
    update_filter: Lacking | None = None


class Selection(Sharded, kw_only=True):
    points: Ids | None = None
    filter: Filter | None = None


class SetPayload(Selection):
    payload: Payload
    key: str | None = None


class DeletePayload(Selection):
    keys: Keys


class Count(Sharded):
    filter: Filter | None = None
    exact: Tuning = None


class PayloadSelector(Model):
    include: Keys | None = None
    exclude: Keys | None = None


class Reading(Sharded, kw_only=True):
    with_payload: bool | Keys | PayloadSelector | None = None
    with_vector: bool | Keys | None = None


class Retrieve(Reading):
    ids: Ids


class Scroll(Reading):
    filter: Filter | None = None
    offset: Id | None = None
    limit: Limit | None = None
    order_by: Lacking | None = None


class SearchParams(Model):
    hnsw_ef: Tuning = None
    exact: Tuning = None
    quantization: Tuning = None
    indexed_only: Tuning = None
    acorn: Tuning = None


class Ranking(Reading, kw_only=True):
    filter: Filter | None = None
    limit: Limit | None = None
    offset: Offset | None = None
    score_threshold: float | None = None
    params: SearchParams | None = None


class Mmr(Model):
    diversity: Annotated[float, Meta(ge=0, le=1)] | None = None
    candidates_limit: Annotated[int, Meta(ge=1, le=limits.MMR_CANDIDATES)] | None = None


class Nearest(Model):
    nearest: list[float] | Id
    mmr: Mmr | None = None


class Query(Ranking):
    query: list[float] | Id | Nearest | None = None
    using: str | None = None
    prefetch: Lacking | None = None
    lookup_from: Lacking | None = None
    with_prefetch_scores: Lacking | None = None


class QueryBatch(Model):
    searches: Annotated[list[Query], Meta(max_length=limits.SEARCHES)]


class NamedVector(Model):
    name: str
    vector: list[float]


class Search(Ranking):
    vector: list[float] | NamedVector


class SearchBatch(Model):
    searches: Annotated[list[Search], Meta(max_length=limits.SEARCHES)]

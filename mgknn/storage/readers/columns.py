"""Which columns of an Arrow schema make up the vectors."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mgknn.inputs.tables import row_labels

_HOLDS = b"mgknn.holds"


def plain(kind: Any) -> Any:
    """Without the wrapping of a dictionary or an extension type."""
    if pa.types.is_dictionary(kind):
        return kind.value_type
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def unwrapped(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        return column.dictionary_decode()
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def noted(name: str, kind: Any, holds: str) -> Any:
    """A field, with what an error should say that it holds."""
    return pa.field(name, kind, metadata={_HOLDS: holds})


def unusable(name: str, holds: str) -> Any:
    return noted(name, pa.null(), holds)


def is_unusable(field: Any) -> bool:
    return bool(pa.types.is_null(field.type) and _HOLDS in (field.metadata or {}))


def holds(field: Any) -> str:
    return str((field.metadata or {}).get(_HOLDS, b"").decode() or field.type)


def is_list(kind: Any) -> bool:
    return hasattr(plain(kind), "value_field")


def _is_nested(kind: Any) -> bool:
    return is_list(kind) and is_list(plain(kind).value_type)


def _is_view(kind: Any) -> bool:
    return isinstance(plain(kind), pa.ListViewType | pa.LargeListViewType)


def _has_float_lists(kind: Any) -> bool:
    """At any depth of lists and structs."""
    inner = [plain(plain(kind).field(i).type) for i in range(plain(kind).num_fields)]
    return (is_list(kind) and pa.types.is_floating(inner[0])) or any(map(_has_float_lists, inner))


def fixed_width(kind: Any) -> int | None:
    while _is_nested(kind):
        kind = plain(kind).value_type
    return getattr(plain(kind), "list_size", None)


def number_type(kind: Any) -> np.dtype[Any] | None:
    """The type of a column of numbers, or of lists of them at any depth; None for any other."""
    if is_list(kind := plain(kind)):
        return number_type(kind.value_type)
    if pa.types.is_decimal(kind):
        return np.dtype(np.float64)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        dtype: np.dtype[Any] = np.dtype(kind.to_pandas_dtype())
        return dtype
    return None


def is_vector(kind: Any) -> bool:
    return is_list(kind) and number_type(kind) is not None


def spelt(schema: Any, *names: str) -> tuple[str, ...]:
    """As the file has them, since warehouses and spreadsheets change the case of names. No column
    stands for two."""
    found = tuple(_spelling(schema, name) for name in names)
    return found if len(set(found)) == len(set(names)) else names


def _spelling(schema: Any, name: str) -> str:
    if schema.get_all_field_indices(name):
        return name
    alike = [each for each in schema.names if each.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else name


def field_type(schema: Any, name: str, url: str) -> Any:
    if len(schema) == 1 and not schema[0].name and name:
        raise ValueError(
            f"{url} holds one matrix and no columns, so --column, --id-column and --attribute "
            "do not apply."
        )
    if (count := len(schema.get_all_field_indices(name))) != 1:
        raise ValueError(
            f"{url} has {count or 'no'} column{'s' * bool(count)} named {name!r}. Its columns "
            f"are {listing(schema.names)}.{_where_else(schema, name, url)}"
        )
    return schema.field(name).type


def _where_else(schema: Any, name: str, url: str) -> str:
    """For a column that pandas would show, though the file does not hold it."""
    labels = (schema.pandas_metadata or {}).get("index_columns", [])
    if any(isinstance(label, dict) and label.get("name") == name for label in labels):
        return " pandas did not store that index: write the file with to_parquet(index=True)."
    return " A partition key is in the folders' names, which are not read." * (f"/{name}=" in url)


def listing(names: Sequence[str]) -> str:
    shown = [*map(repr, names)]
    return ", ".join(shown if len(shown) <= 8 else [*shown[:5], "...", *shown[-2:]])


def choose(schema: Any, others: Collection[str | None], url: str) -> tuple[str, ...]:
    """The one list of numbers if there is such a column, else every column."""
    others = {*others, *row_labels(schema)}
    fields = [field for field in schema if field.name not in others]
    if not fields:
        raise ValueError(f"{url} has no column that could hold vectors.")
    usable = [f for f in fields if is_vector(f.type)]
    if not (lists := [f for f in usable if not (_is_nested(f.type) or _is_view(f.type))] or usable):
        return tuple(field.name for field in fields)
    # Embeddings that are wrapped in something must not lose to token ids.
    floats = [f for f in fields if _has_float_lists(f.type)]
    if len(rivals := [f.name for f in fields if f in usable or f in floats]) > 1:
        problem = f"{url} has lists in {listing(rivals)}. Choose one with --column"
        if len(lists) > 1 or (floats and lists[0] not in floats):
            raise ValueError(f"{problem}.")
        warnings.warn(f"{problem}, unless {lists[0].name!r} is right.", stacklevel=1)
    return (lists[0].name,)


def row_type(schema: Any, names: Sequence[str], url: str) -> np.dtype[Any]:
    types = []
    for name in names:
        kind = field_type(schema, name, url)
        if pa.types.is_struct(kind) and {"indices", "values"} <= {field.name for field in kind}:
            raise ValueError(
                f"Column {name!r} of {url} holds Spark ML vectors. Write them as lists, with "
                "pyspark.ml.functions.vector_to_array."
            )
        if (dtype := number_type(kind)) is None:
            raise ValueError(
                f"Column {name!r} of {url} holds {holds(schema.field(name))}, not numbers or lists "
                "of numbers. Name the vectors' columns with --column, or this one with --id-column "
                "or --attribute."
            )
        if is_list(kind) and len(names) > 1:
            raise ValueError(f"Column {name!r} of {url} holds lists, so it must be chosen alone.")
        types.append(dtype)
    return np.result_type(*set(types))

"""Which columns of a Parquet schema make up the vectors. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mgknn.inputs.matrices import stored_type
from mgknn.inputs.tables import row_labels


def plain(kind: Any) -> Any:
    """Without the wrapping of a dictionary or an extension type."""
    if pa.types.is_dictionary(kind):
        return kind.value_type
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def is_list(kind: Any) -> bool:
    tests = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(plain(kind)) for test in tests)


def number_type(kind: Any) -> np.dtype[Any] | None:
    """How a column of numbers, or of lists of numbers, is stored; None for any other."""
    kind = plain(plain(kind).value_type if is_list(kind) else kind)
    if pa.types.is_decimal(kind):
        return np.dtype(np.float64)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return stored_type(np.dtype(kind.to_pandas_dtype()), "")
    return None


def integer_type(kind: Any) -> np.dtype[Any] | None:
    """Warehouses export their integer keys as decimals with no fraction."""
    if pa.types.is_decimal(kind := plain(kind)) and not kind.scale:
        return np.dtype(np.int64)
    return np.dtype(kind.to_pandas_dtype()) if pa.types.is_integer(kind) else None


def field_type(schema: Any, name: str, url: str) -> Any:
    if (count := schema.names.count(name)) != 1:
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


def choose(schema: Any, id_column: str | None, url: str) -> tuple[str, ...]:
    """The one list of numbers if there is such a column, else every column."""
    others = {id_column, *row_labels(schema)}
    fields = [field for field in schema if field.name not in others]
    lists = [f.name for f in fields if is_list(f.type) and number_type(f.type) is not None]
    if len(lists) > 1:
        raise ValueError(f"{url} has lists in {listing(lists)}. Choose one with --column.")
    if not fields:
        raise ValueError(f"{url} has no column that could hold vectors.")
    return tuple(lists or [field.name for field in fields])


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
                f"Column {name!r} of {url} holds {kind}, not numbers or lists of numbers. Name "
                "the vectors' columns with --column, or the ids' with --id-column."
            )
        if is_list(kind) and len(names) > 1:
            raise ValueError(f"Column {name!r} of {url} holds lists, so it must be chosen alone.")
        types.append(dtype)
    return stored_type(np.result_type(*set(types)), url)

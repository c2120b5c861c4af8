"""CSV and TSV. The first records tell the separator, the header and each column's type."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mgknn.storage.readers import columns
from mgknn.storage.readers.text import NUMBER, Parser, Record, Syntax, TextFile, parsed, sample

#: In the order of preference: a file with semicolons may have commas in its numbers.
_SEPARATORS = "\t;,|"
#: For a file of one column: ASCII's unit separator.
_NO_SEPARATOR = "\x1f"
_ENCLOSED = re.compile(r'"[^"]*"?|\[[^\]]*\]?')
_VECTOR = re.compile(rf"[\[{{][\[\s]*(np\.\w+\()?{NUMBER}([\s,)].*|[\]}}]+)", re.DOTALL)
_TRUTHS = re.compile(r"(?i)\[\s*(true|false)[\s,\]].*", re.DOTALL)
#: A fingerprint, with too many digits for a number or with a zero in front.
_BIT_STRING = re.compile("[01]{16,}|0[01]{7,}")
_TOTAL = re.compile(rb'(?i)[\s,;|]*"?(grand )?(totals?|sum):?"?[\s,;|]')
#: What pandas calls its index in a header, and after reading that back.
_ROW_LABELS = re.compile(r"(Unnamed: 0(\.[0-9]+)?)?")


@dataclass(frozen=True)
class Hints:
    """What the user has said that tells a header from a row."""

    header: bool | None = None
    names: Collection[str] = ()


@dataclass(frozen=True)
class _Dialect(Parser):
    separator: str
    names: tuple[str, ...] = ()
    #: The columns after those, which a separator at the end of each line makes.
    spare: int = 0
    decimal_point: str = "."
    #: Whether a space follows each separator.
    padded: bool = False

    @cached_property
    def _record(self) -> re.Pattern[bytes]:
        """A quote opens a value only at its start, and must close it at its end."""
        ends = rf"{re.escape(self.separator)}\r\n"
        quoted = rf'(?<![^{ends}])"(?:[^"]++|"")*+"(?= *[{ends}])'
        record = rf'(?:[^"\r\n]++|{quoted}|(?<=[^{ends}])")*+(?:\r\n?|\n)'
        return re.compile(f"({record})|.+".encode(), re.DOTALL)

    def split(self, data: bytes) -> list[bytes]:
        return [*filter(None, self._record.findall(data))] if b'"' in data else super().split(data)

    def spelling(self) -> str:
        return self.decimal_point

    def is_hollow(self, text: bytes) -> bool:
        return not text.strip(b' \t\r\n"' + self.separator.encode())

    def read(self, texts: Sequence[bytes], types: dict[int, Any] | None) -> Any:
        """The columns of those numbers, or with None, all of a record's."""
        data, keys = b"".join(texts), [f"f{i}" for i in range(len(self.names) + self.spare)]
        wanted = {keys[i]: kind for i, kind in (types or {}).items()}
        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=len(data) + 1,
                    column_names=keys,
                    autogenerate_column_names=not keys,
                ),
                pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=wanted,
                    include_columns=[*wanted],
                    null_values=[""],
                    strings_can_be_null=True,
                    decimal_point=self.decimal_point,
                ),
            )
        except pa.ArrowInvalid as error:
            raise ValueError(self._explained(str(error))) from None

    def _explained(self, message: str) -> str:
        if found := re.search(r"Expected (\d+) columns, got (\d+)", message):
            return (
                f"it has {found[2]} fields, but the first line has {found[1]}. Remove any title "
                f"above the table, and put quotes around values that hold {self.separator!r}."
            )
        if found := re.search(r"column #(\d+): .*?invalid value ('.*)", message, re.DOTALL):
            return f"{found[2]} in column {self.names[int(found[1])]!r} is not a number."
        return message

    def parse(self, texts: Sequence[bytes], schema: Any) -> Any:
        numbers = {name: number for number, name in enumerate(self.names)}
        types = {numbers[f.name]: f.type if f.type == pa.float64() else pa.string() for f in schema}
        types |= {len(self.names) + i: pa.string() for i in range(self.spare)}
        table = self.read(texts, types)
        for spare in table.columns[len(schema) :]:
            if pc.any(pc.match_substring_regex(spare, r"\S")).as_py():
                raise ValueError("it has more values than the first line.")
        result = {}
        for field, column in zip(schema, table.columns, strict=False):
            if columns.is_list(field.type):
                column = _vectors(column.combine_chunks(), field.name, field.type.value_type)
            elif field.type == pa.bool_():
                column = _truths(column, field.name)
            elif self.padded and field.type == pa.string() and numbers[field.name]:
                column = pc.replace_substring_regex(column, "^ ", "")
            result[field.name] = column
        return pa.table(result)


def _vectors(cells: Any, name: str, kind: Any) -> Any:
    """As JSON, Python, NumPy and PostgreSQL print them, or booleans as a string of bits."""
    cells = pc.ascii_trim_whitespace(cells)
    if kind == pa.bool_():
        bare = pc.match_substring_regex(cells, "^[01]+$")
        cells = pc.if_else(bare, pc.replace_substring_regex(cells, "(.)", r" \1"), cells)
        cells = pc.replace_substring_regex(cells, "^ (.*)", r"[\1]")
    closed = pc.or_(pc.ends_with(cells, "]"), pc.ends_with(cells, "}"))
    if not pc.all(closed, skip_nulls=False).as_py():
        example = "0110 or [True, False]" if kind == pa.bool_() else "[0.1, 0.2]"
        raise ValueError(f"column {name!r} does not hold a whole vector, such as {example}.")

    def some_have(text: str) -> bool:
        return bool(pc.any(pc.match_substring(cells, text)).as_py())

    if some_have("..."):
        raise ValueError(
            f"the vector in {name!r} was cut short with '...' when it was written. Convert arrays "
            "with tolist() first."
        )
    if some_have("np."):
        cells = pc.replace_substring_regex(cells, r"np\.\w+\(([^()]*)\)", r"\1")
    cells = pc.ascii_trim(cells, "[]{} \t\r\n")
    lists = pc.split_pattern(cells, ",") if some_have(",") else pc.ascii_split_whitespace(cells)
    numbers = pc.ascii_trim_whitespace(lists.values).cast(kind)
    return pa.ListArray.from_arrays(lists.offsets, numbers)


def _truths(cells: Any, name: str) -> Any:
    try:
        return pc.ascii_trim_whitespace(cells).cast(pa.bool_())
    except pa.ArrowInvalid:
        raise ValueError(f"the value in column {name!r} is neither true nor false.") from None


def _separator(lines: Sequence[Record]) -> str:
    bare = _ENCLOSED.sub("x", b"".join(line.text for line in lines).decode())
    rows = re.findall("[^\r\n]+", bare) or [""]
    steady = (
        s for s in _SEPARATORS + " " if {row.count(s) for row in rows} == {rows[0].count(s) or -1}
    )
    present = (s for text in (rows[0], bare) for s in _SEPARATORS if s in text)
    return next(steady, None) or next(present, _NO_SEPARATOR)


def _is_numeric(cell: str) -> bool:
    return bool(re.fullmatch(NUMBER, cell.replace(",", ".")) or _VECTOR.fullmatch(cell))


def _is_truth(cell: str) -> bool:
    return cell.lower() in ("true", "false")


def _is_value(cell: str) -> bool:
    return _is_numeric(cell) or _is_truth(cell) or bool(_TRUTHS.fullmatch(cell))


def _are_bit_strings(cells: Sequence[str]) -> bool:
    """A bad cell does not make the others numbers."""
    if {*"".join(cells)} <= {*"01"}:
        return any(map(_BIT_STRING.fullmatch, cells))
    return 2 * sum(bool(_BIT_STRING.fullmatch(cell)) for cell in cells) >= len(cells)


def _has_header(cells: Sequence[Sequence[str]], names: Collection[str]) -> bool | None:
    """By what the first record has above the columns of numbers. None if that leaves it open."""
    top = [column[0] for column in cells]
    if any(name in top and name and not _is_numeric(name) for name in names):
        return True
    above = [c[0] for c in cells if any(c[1:]) and all(map(_is_value, filter(None, c[1:])))]
    if any(_is_truth(c[0]) and any(map(_is_numeric, c[1:])) for c in cells):
        return True
    numbers = [*filter(_is_value, above or top)]
    if not numbers:
        return True
    words = len(numbers) < len(above)
    if numbers == [*map(str, range(len(numbers)))]:  # As pandas numbers its columns.
        return words or not top[0] or None
    return None if words else False


def _decimal_point(cells: Sequence[str]) -> str:
    """A comma, if a number has one that cannot set off thousands."""
    commas = (
        cell for cell in cells if "," in cell and re.fullmatch(NUMBER, cell.replace(",", "."))
    )
    return "." if all(re.fullmatch("[-+]?[1-9][0-9]{,2},[0-9]{3}", c) for c in commas) else ","


def _field(name: str, cells: Sequence[str], line: int) -> Any:
    if any(map(_VECTOR.fullmatch, cells)):
        return pa.field(name, pa.list_(pa.float64()))
    if _TRUTHS.fullmatch(cells[0]) or _are_bit_strings(cells):
        return pa.field(name, pa.list_(pa.bool_()))
    if _is_truth(cells[0]):
        return pa.field(name, pa.bool_())
    if any(map(_is_numeric, cells)) or not cells[0]:
        return pa.field(name, pa.float64())
    return columns.noted(name, pa.string(), f"text, such as {cells[0][:40]!r} in line {line}")


class Delimited(TextFile):
    def __init__(self, url: str, hints: Hints) -> None:
        self.url = url
        dialect = _Dialect(_separator(sample(url, Syntax())))
        if not (records := sample(url, dialect)):
            self._begin(())
            return
        count = parsed(url, records[:1], partial(dialect.read, types=None)).num_columns
        dialect = replace(dialect, names=tuple(map(str, range(count))))
        as_text = partial(dialect.read, types=dict.fromkeys(range(count), pa.string()))
        raw = [c.fill_null("").to_pylist() for c in parsed(url, records, as_text).columns]
        cells = [[cell.strip() for cell in column] for column in raw]
        while len(cells) > 1 and not any(cells[-1]):
            cells.pop()
        header = _has_header(cells, hints.names) if hints.header is None else hints.header
        if header is None:
            raise ValueError(
                f"Line {records[0].line} of {url} could be the columns' names or a row: "
                f"{columns.listing([c[0][:20] for c in cells])}. Give --header or --no-header."
            )
        names = tuple(c[0] for c in cells) if header else dialect.names[: len(cells)]
        self.is_named, body, cells = header, records[header:], [c[header:] for c in cells]
        self._begin(body)
        if body:
            if (
                header
                and not any(_is_value(c[0]) for c in cells)
                and any(map(_is_numeric, chain(*cells)))
            ):
                raise ValueError(
                    f"Line {body[0].line} of {url} has no numbers. Leave one line of names above "
                    "the rows, with no title or units."
                )
            pairs = zip(names, cells, strict=True)
            self.schema = pa.schema([_field(*pair, body[0].line) for pair in pairs])
            # With commas as separators too, a quoted number is no sign of how the others are spelt.
            point = "." if dialect.separator == "," else _decimal_point([*chain(*cells)])
            padded = all(cell.startswith(" ") for column in raw[1:] for cell in column)
            self.parser = _Dialect(dialect.separator, names, count - len(names), point, padded)

    def check_end(self, n_rows: int, last: Record | None) -> None:
        if last and _TOTAL.match(last.text):
            warnings.warn(
                f"Line {last.line} of {self.url} looks like a total, but is read as a row.",
                stacklevel=1,
            )

    def id_field(self, name: str) -> Any:
        return pa.field(name, pa.string())

    def attribute_field(self, name: str) -> Any:
        return super().attribute_field(name).with_type(pa.string())

    def choose(self, others: Collection[str | None]) -> tuple[str, ...]:
        schema = self.schema
        while len(schema) > 1 and _ROW_LABELS.fullmatch(schema[0].name):
            schema = schema.remove(0)
        names = columns.choose(schema, others, self.url)
        chosen = set(names)
        one_of = {field.type: field.name for field in schema if field.name in chosen}
        if {pa.bool_(), pa.float64()} <= one_of.keys():
            raise ValueError(
                f"Column {one_of[pa.bool_()]!r} of {self.url} holds true and false, but column "
                f"{one_of[pa.float64()]!r} does not. Name the vectors' columns with --column, or "
                "the others with --id-column or --attribute."
            )
        return names

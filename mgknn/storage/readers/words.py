"""Word vectors as text, with a word and its values on each line: GloVe, word2vec and fastText."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mgknn.storage.readers.text import NUMBER, Parser, Record, Syntax, TextFile, sample

_WORD, _VECTOR = "word", "vector"


@dataclass(frozen=True)
class _Words(Parser):
    width: int

    def parse(self, texts: Sequence[bytes], schema: Any) -> Any:
        lines = pc.ascii_rtrim_whitespace(pa.array(texts, pa.string()))
        # From the right, since a few of GloVe's words have spaces in them.
        fields = pc.ascii_split_whitespace(lines, max_splits=self.width, reverse=True)
        words = pc.list_element(fields, 0)
        if pc.min(pc.list_value_length(fields)).as_py() <= self.width:
            raise ValueError(f"it has fewer than the {self.width} values that each word must have.")
        if pc.any(pc.match_substring_regex(words, rf"\s{NUMBER}(\s|$)")).as_py():
            raise ValueError(f"it has more than the {self.width} values that each word must have.")
        table = {_WORD: words}
        if _VECTOR in schema.names:
            values = pc.list_slice(fields, 1).flatten().cast(pa.float64())
            table[_VECTOR] = pa.FixedSizeListArray.from_arrays(values, self.width)
        return pa.table(table)


class Words(TextFile):
    id_column = _WORD

    def __init__(self, url: str) -> None:
        self.url, self._count = url, None
        records = sample(url, Syntax())
        first = records[0].text.split() if records else []
        if len(first) == 2 and all(map(bytes.isdigit, first)):
            (self._count, width), records = map(int, first), records[1:]
        else:
            width = len(first) - 1
        self._begin(records)
        if not records:
            self.check_end(0, None)
            return
        if width < 1 or (len(first) > 1 and first[0].endswith((b",", b";")) and len(first[0]) > 1):
            raise ValueError(
                f"Line {records[0].line} of {url} is not a word and its values, set apart by "
                "spaces. If the file is a table, end its name in .csv."
            )
        starts = (record.text.split()[0].decode() for record in records)
        if self._count is None and all(re.fullmatch(NUMBER, start) for start in starts):
            raise ValueError(
                f"Line {records[0].line} of {url} begins with a number, as do the next, so that "
                "could be a word or a value. End the file's name in .csv to read it as a table, "
                "and add --id-column 0 if the first numbers are ids."
            )
        self.parser = _Words(width)
        self.schema = pa.schema({_WORD: pa.string(), _VECTOR: pa.list_(pa.float64(), width)})

    def check_end(self, n_rows: int, last: Record | None) -> None:
        if self._count not in (None, n_rows):
            raise ValueError(
                f"The first line of {self.url} promises {self._count} words, but it has {n_rows}."
            )

"""Text as people save it gives the clean file's rows, or a message with the line and the cause."""

import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mgknn.storage import contents
from mgknn.storage.readers import text
from tests.service.reading import read

pytestmark = pytest.mark.usefixtures("cli")

ROWS, IDS = [[0.5, -1.25], [2, 1500]], ["é1", "x07"]
CLEAN = "id,a,b\né1,0.5,-1.25\nx07,2,1500\n"
OBJECTS = '{"id": "é1", "v": [0.5, -1.25]}\n{"v": [2, 1500], "id": "x07"}\n'
WORDS = "é1 0.5 -1.25\nx07 2 1500\n"


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize("step", [2**26, 1])
def test_line_ends_marks_and_blank_lines(step, monkeypatch):
    monkeypatch.setattr(contents, "STEP_BYTES", step)
    for name, clean, id_column in [
        ("x.CSV", CLEAN, "id"),
        ("x.jsonl", OBJECTS, "id"),
        ("x.txt", WORDS, None),
        ("x.vec", f"2 2\n{WORDS}", None),
    ]:
        for end in "\r\n", "\r", "\n \n\n":
            for content in (spelt := clean.replace("\n", end)).strip(), f"\ufeff{end}{spelt}":
                assert read(saved(name, content), id_column) == (ROWS, IDS), content


def test_true_and_false():
    bits = pd.DataFrame([[True, False, True], [False, False, True]], IDS).add_prefix("b")
    clean, rows = bits.to_csv(index_label="id"), bits.to_numpy().tolist()
    for content in clean, clean.replace(",", ", "), clean.replace("True", "TRUE").replace(",", ";"):
        assert read(saved("x.csv", content), "id") == (rows, IDS), content
    for content, n_rows in (bits.to_csv(index=False, header=False), 2), ("true,false,true", 1):
        assert read(saved("x.csv", content))[0] == rows[:n_rows]
    for content, cause in [
        ("a,b\nTrue,False\nTrue,maybe\n", "Line 3 .* 'b' is neither true nor false"),
        ("a,b\nTrue,False\nTrue,\n", "[Ll]ine 3"),
        ("a,sold\n0.5,False\n1.5,True\n", "'sold' .* true and false, but column 'a' does not"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read(saved("x.csv", content))


def test_a_header_of_true_and_false_above_numbers():
    for header in "False,True", "true,pred":
        assert read(saved("x.csv", f"{header}\n0,1\n1,0\n"))[0] == [[0, 1], [1, 0]]


@pytest.mark.parametrize("width", [8, 17, 166])
def test_fingerprints_in_one_cell(width):
    bits = np.array([np.arange(width) % 3 == 0, np.arange(width) % 4 == 1])
    strings = ["".join(map(str, row.astype(int))) for row in bits]
    for cells in strings, [str(row) for row in bits.tolist()], [*map(str, bits)]:
        clean = pd.DataFrame({"fp": cells}, IDS).to_csv(index_label="id")
        for content in clean, clean.replace("\n", "\r\n"):
            assert read(saved("x.csv", content), "id") == (bits.tolist(), IDS)
    assert read(saved("x.csv", "\n".join(strings)))[0] == bits.tolist()
    for odd in strings[0][1:], strings[0][1:] + "2":
        with pytest.raises(ValueError, match=r"[Ll]ine 3"):
            read(saved("x.csv", f"fp\n{strings[1]}\n{odd}\n"))
    assert read(saved("x.csv", "n\n10000000\n10\n"))[0] == [[1e7], [10]]


def test_tables_as_people_save_them():
    for content in [
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", ", ", " ")),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("id,a,b", "ID ,A ,B "),
        CLEAN.replace("\n", ",\n") + ",,,\n",
        re.sub("([^,\n]+)", r'"\1"', CLEAN),
        ",id,a,b\n0,é1,5E-1,-1.25\n1,x07,+2.,1.5e3\n",
        "id,0,1\né1,0.5,-1.25\nx07,2,1500\n",
        'id,note,v\né1,"a ""b"",\n\nc","[0.5, -1.25]"\nx07,5" disk,"[2,1500]"\n',
        'id,v\né1,"[ 0.5\n -1.25]"\nx07,[   2. 1500.]\n',
        'id,v\né1,"[np.float32(0.5), np.float32(-1.25)]"\nx07,"[[2, 1500]]"\n',
        "id\tv\né1\t{0.5,-1.25}\nx07\t{2,1500}\n",
    ]:
        assert read(saved("x.csv", content), "id") == (ROWS, IDS), content
    assert read(saved("x.csv", CLEAN.partition("\n")[2]), "0") == (ROWS, IDS)
    for name in "x.csv", "x.jsonl":
        assert read(saved(name, "[0.5, -1.25]\n[2, 1500]\n"))[0] == ROWS
    np.savetxt("x.csv", ROWS)
    assert read("x.csv")[0] == ROWS
    pd.DataFrame(ROWS).to_csv("x.csv")
    assert read("x.csv")[0] == ROWS
    pd.DataFrame(ROWS).to_csv("x.csv", index=False)
    assert (read("x.csv", header=True)[0], read("x.csv", header=False)[0]) == (
        ROWS,
        [[0, 1], *ROWS],
    )
    with pytest.warns(UserWarning, match="Line 3 .* has no values"):
        assert read(saved("x.csv", CLEAN.replace("x07", ",,\nx07")), "id") == (ROWS, IDS)
    with pytest.warns(UserWarning, match="Line 4 .* looks like a total"):
        assert read(saved("x.csv", f"{CLEAN}Total,2.5,1498.75"), "id")[1] == [*IDS, "Total"]


def test_words_and_ids_stay_as_written():
    words = ["the", ". . .", '"', "a\xa0b", "1", "nan", ","]
    assert read(saved("x.txt", "".join(f"{word} 1 2\n" for word in words)))[1] == words
    assert read(saved("x.vec", "2 1\n7 0.5\n8 1\n")) == ([[0.5], [1]], ["7", "8"])
    # The type is that of all the ids, not of the first few.
    ids = [*range(text.SAMPLE + 9), 2**64 - 1]
    for last, expected in ([], ids), (["x"], [*map(str, ids), "x"]):
        content = "id,a\n" + "".join(f"{key},1\n" for key in ids + last)
        assert read(saved("x.csv", content), "id")[1] == expected


LONG = "a,b\n" + "1,2\r\n\r\n" * 70
REFUSED = [
    ("x.csv", "0,1\n0.5,2\n", "Line 1 .* names or a row: '0', '1'. Give --header or --no-header"),
    ("x.csv", "n/a,1.5\n0.5,2\n", "Line 1 .* --header or --no-header"),
    ("x.csv", "Report\n\na,b\n1,2\n", "Line 3 .* 2 fields, but the first line has 1. Remove any"),
    ("x.csv", "Report,\na,b\n1,2\n", "Line 2 .* has no numbers. Leave one line of names"),
    ("x.csv", "a,b\n1,x\n", "'b' .* holds text, such as 'x' in line 2"),
    ("x.csv", f"{LONG}1,n/a\n", "Line 142 .* 'n/a' in column 'b' is not a number"),
    ("x.csv", f"{LONG}1,\n", "Line 142 .* no value in column 'b'"),
    ("x.csv", f"{LONG}1,inf\n", "Line 142 .* inf in column 'b'"),
    ("x.csv", f"{LONG}1\n", "Line 142 .* has 1 fields"),
    ("x.csv", f"{LONG}1,2,3\n", "Line 142 .* has 3 fields"),
    ("x.csv", f'{LONG}1,"2\n3,4\n', "Line 142 .* a quote that is not closed"),
    ("x.csv", "a,b,\n" + "1,2,\n" * 70 + "1,2,3\n", "Line 72 .* more values than the first"),
    ("x.csv", "a;b\n1,500;2\n", "Line 2 .* '1,500' in column 'a'"),
    ("x.csv", "a;b\n0,5;2\n1.500;2\n", "Line 3 .* '1.500' in column 'a'"),
    ("x.csv", 'n,v\n"a\nb",[1 2]\nc,[1 2 3]\n', "Line 4 .* 3 values in 'v', where 2"),
    ("x.csv", "n,v\na,[1 2]\nc,[1 2", "Line 3 .* does not hold a whole vector"),
    ("x.csv", "n,v\na,[1 ... 2]\n", "Line 2 .* cut short"),
    ("x.csv", "a,b\n1,2\né,2\n".encode("cp1252"), "Line 3 .* not UTF-8"),
    ("x.csv", "a,b\n1,2\n".encode("utf-16"), "Line 1 .* not UTF-8"),
    ("x.csv", "a,b\n", "has no rows"),
    ("x.jsonl", OBJECTS * 40 + '{"v": [1, "2"]}', "Line 81 .* from number to string"),
    ("x.jsonl", OBJECTS * 40 + '{"w": [1, 2]}', "Line 81 .* no value in column 'v'"),
    ("x.jsonl", OBJECTS * 40 + '{"v": [1, 2', "Line 81 .* not a whole JSON record"),
    ("x.jsonl", OBJECTS.replace("\n", " "), "Line 1 .* must hold one record"),
    ("x.jsonl", '{"a": 1}\n' * 80 + '{"a": 1, "b": 2}', "Line 81 .* unexpected field"),
    ("x.json", '[{"v": [1]}, {"v": [2]}]', "Line 1 .* one JSON document"),
    ("x.txt", f"{WORDS}a 1\n", "Line 3 .* fewer than the 2 values"),
    ("x.txt", f"{WORDS}a 1 2 3\n", "Line 3 .* more than the 2 values"),
    ("x.txt", f"{WORDS}a 1 x\n", "Line 3 .* 'x'"),
    ("x.txt", "0.5 1\n2 3\n", "Line 1 .* could be a word or a value"),
    ("x.txt", "0.5, 1\n2, 3\n", "Line 1 .* end its name in .csv"),
    ("x.vec", f"3 2\n{WORDS}", "promises 3 words, but it has 2"),
]


@pytest.mark.parametrize("step", [2**26, 2000])
def test_a_refusal_names_the_line_and_the_cause(step, monkeypatch):
    monkeypatch.setattr(contents, "STEP_BYTES", step)
    for name, content, cause in REFUSED:
        with pytest.raises(ValueError, match=cause):
            read(saved(name, content))


def test_a_line_without_end_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(text, "LONGEST_RECORD", 2**16)
    with pytest.raises(ValueError, match=r"Line 2 .* longer than the limit"):
        read(saved("x.csv", "a\n" + "1" * 2**19))


def result():
    with open("found.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_queries_are_matched_by_name_or_without_a_header_by_position(cli):
    cli(f"build {saved('x.csv', CLEAN)} index --id-column id")
    cli(f"build {saved('bare.csv', CLEAN[7:])} bare --id-column 0")
    for index, queries, query_ids in [
        ("index", "B,Id,a\n-1.25,p,0.5\n1500,q,2\n", ["p", "q"]),
        ("index", "0.5,-1.25\n2,1500\n", [None, None]),
        ("bare", "0.5,-1.25\n2,1500\n", [None, None]),
        ("bare", CLEAN[7:], IDS),
    ]:
        cli(f"search {index} {saved('q.csv', queries)} -k 1 -o found.csv --device cpu")
        found = [(row.get("query_id"), row["id"], row["distance"]) for row in result()]
        assert found == list(zip(query_ids, IDS, "00", strict=True))


def test_an_id_that_looks_like_a_formula_stays_text(cli, small_files):
    formulas = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", " =1", "\uff1d1", "'a", "=a\n=b"]
    plain = ['a,"b"\n=c', "é-1", "nul\0"]
    rows = np.random.default_rng(0).normal(size=(12, 1))
    pd.DataFrame({"id": formulas + plain, "n": -np.arange(12), "v": list(rows)}).to_parquet("x.pq")
    cli(f"{(search := 'search x.pq x.pq -k 2 --device cpu -o')} found.csv --id-column id")
    for column in "id", "query_id":
        assert [row[column] for row in result()[::2]] == [f"'{each}" for each in formulas] + plain
    nearest = np.sort(np.abs(rows - rows.T))[:, 1]
    assert [float(row["distance"]) for row in result()[1::2]] == nearest.tolist()
    assert "NUL" in cli(f"{search} found.npz --id-column id", code=2)
    cli(f"{search} found.csv --id-column n")
    assert result()[2]["id"] == "-1"

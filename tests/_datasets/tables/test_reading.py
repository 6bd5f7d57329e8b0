import csv
import json
import lzma
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import fs

from ray_torchsource._columns.decode import decode
from ray_torchsource._datasets.tables import read_table, text, text_file

ROWS = [
    {"id": "007", "text": 'Café; "crème",\nthé', "stars": 5, "price": 1.5},
    {"id": "12", "text": "NA", "stars": None, "price": 20.0},
]
CSV = 'id,text,stars,price\n007,"Café; ""crème"",\nthé",5,1.5\n12,NA,,20\n'
SEMICOLONS = 'id;text;stars;price\n007;"Café; ""crème"",\nthé";5;1.5\n12;NA;;20\n'
TSV = 'id\ttext\tstars\tprice\n007\t"Café; ""crème"",\nthé"\t5\t1.5\n12\tNA\t\t20\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CLEAN = {"a.csv": CSV, "a.tsv": TSV, "a.jsonl": JSONL, "a.json": json.dumps(ROWS, indent=1)}


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content=None):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    table = read_table(fs.LocalFileSystem(), name)
    columns = [[value for chunk in column.chunks for value in decode(chunk)] for column in table.columns]
    return [dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True)]


def same(one, other):
    """Equal in their types too, so 1 is not 1.0."""
    return repr(one) == repr(other)


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(
    "save",
    [
        str,
        str.rstrip,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: f"\n{text}\n  \n",
    ],
    ids=["clean", "no last newline", "windows", "old mac", "blank lines"],
)
def test_files_as_people_save_them_give_the_same_rows(name, save):
    assert same(read(name, save(CLEAN[name])), ROWS)
    assert same(read(name.upper(), save(CLEAN[name])), ROWS)


SPREADSHEETS = {
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace("1.5", "1,50"),
    "tabs": TSV,
    "sep": "sep=;\n" + SEMICOLONS,
    "title": "Reviews of 2024\n" + CSV,
    "titles set apart": "Reviews, 2024\nExported:,today\n\n" + CSV,
    "padded title": "Reviews;;;\n;;;\n" + SEMICOLONS,
    "comment": "#exported\n" + CSV,
    "empty rows": CSV.replace("price\n", "price\n,,,\n\n") + ",,,\n",
    "empty columns": CSV.replace("price\n", "price,,\n").replace("5\n", "5,,\n").replace("20\n", "20,,\n"),
    "spaced": 'id, text, stars, price \n007, "Café; ""crème"",\nthé", 5, 1.5 \n12, NA, , 20\n',
    "joined": CSV.replace("\n12", "\n\ufeffid,text,stars,price\n12"),
}


@pytest.mark.parametrize("form", SPREADSHEETS)
def test_spreadsheets_give_the_same_rows(form):
    assert same(read("a.csv", SPREADSHEETS[form]), ROWS)


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (",text\n0,a b\n", [{"column_1": 0, "text": "a b"}]),
        (",text\n\nx,a\ny,b\n", [{"column_1": "x", "text": "a"}, {"column_1": "y", "text": "b"}]),
        ("0,1\n5,6\n", [{"0": 5, "1": 6}]),
        ("#id,text\na,b\n", [{"#id": "a", "text": "b"}]),
        ("first name, last name\na,b\n", [{"first name": "a", "last name": "b"}]),
        (
            "the id,text,note\na,,\nb,c,d\n",
            [{"the id": "a", "text": None, "note": None}, {"the id": "b", "text": "c", "note": "d"}],
        ),
        ("Review text\na; b\nc; d\n", [{"Review text": "a; b"}, {"Review text": "c; d"}]),
        ("name;price, net\na;1,5\n", [{"name": "a", "price, net": 1.5}]),
        ('"a\nb","c, d"\n x, y\n', [{"a\nb": " x", "c, d": " y"}]),
        ("By year\n\nland,2020,2021\nx,1,2\n", [{"land": "x", "2020": 1, "2021": 2}]),
        (
            "the name;price\na;1,5\nb;2,5\n",
            [{"the name": "a", "price": 1.5}, {"the name": "b", "price": 2.5}],
        ),
        ("The tags\na;b\n", [{"The tags": "a;b"}]),
        ("#id,\na,b\n", [{"#id": "a", "column_2": "b"}]),
        ("id,text\n", []),
        ("", []),
    ],
)
def test_a_header_is_never_taken_for_a_title(content, rows):
    assert same(read("a.csv", content), rows)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1 -2 0", [1, -2, 0]),
        ("1 2.50 .5 1e-05 -0", [1.0, 2.5, 0.5, 1e-05, -0.0]),
        ("9223372036854775807 1", [2**63 - 1, 1]),
        ("0.10000000000000001 1.000000000000000056e-01 0.30000000000000004", [0.1, 0.1, 0.1 + 0.2]),
        *((f"1 {cell}", None) for cell in ("007", "00.5", "+49", "NA", "nan", "inf", "1_0", "0x1", "\u0661")),
        *((f"1 {cell}", None) for cell in ("true", "2310009E13", "1e999", "1e-999", "2024-01-02")),
        ("1 9223372036854775808", None),
        ("0.5 9007199254740993", None),
        ("1 3.14159265358979323846", None),
    ],
)
def test_a_column_is_numeric_only_if_no_cell_loses_anything(cells, values, monkeypatch):
    for characters in 1, 1000:
        monkeypatch.setattr(text_file, "CHUNK_CHARACTERS", characters)
        rows = read("a.csv", "\n".join(["x", *cells.split()]))
        assert same([row["x"] for row in rows], values or cells.split())


def test_a_mark_that_may_group_thousands_stays_text_unless_another_cell_decides(caplog):
    rows = read("a.csv", "a;b;c;d\n1.234;1,234;1,234;1,5\n5;5;0,5;1.5\n")
    assert rows[0] == {"a": "1.234", "b": "1,234", "c": 1.234, "d": "1,5"}
    assert [message[:10] for message in caplog.messages] == ["Column 'a'", "Column 'b'"]


@pytest.mark.parametrize("odd", ["n/a", "1,234.5", "$5", "(7)", "\u22127", "12 %", "1\u00a0234,5"])
def test_the_cell_that_keeps_numbers_as_text_is_named(odd, caplog):
    rows = read("a.tsv", f"x\tid\tday\n1\t007\t1.2.2024\n2.5\t12\t3.4.2024\n{odd}\t13\t5.6.2024\n")
    assert [row["x"] for row in rows] == ["1", "2.5", odd]
    assert caplog.messages == [f"a.tsv: column 'x' stays text, since {odd!r} is not a plain number."]


texts = st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff")).map(lambda text: text + "x")


@given(
    st.lists(
        st.tuples(st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False, allow_infinity=False), texts),
        max_size=4,
    ),
    st.sampled_from(",\t|"),
)
def test_any_rows_survive_the_standard_writer(rows, separator):
    with open("a.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("n", "x", "text"), *rows])
    assert same([tuple(row.values()) for row in read("a.csv")], rows)


@given(
    st.lists(
        st.lists(st.text('a ,;|"\n#', max_size=4).map("b{}".format), min_size=2, max_size=2), max_size=4
    ),
    st.sampled_from(["id", "the id", "#id"]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\r\n"]),
)
def test_other_separators_in_the_cells_never_move_the_header(rows, name, separator, line_end):
    with open("a.csv", "w", newline="") as file:
        csv.writer(file, delimiter=separator, lineterminator=line_end).writerows([(name, "text"), *rows])
    assert read("a.csv") == [{name: first, "text": second} for first, second in rows]


scalars = st.none() | st.booleans() | st.integers() | st.sampled_from([0.5, "", "2024-01-02", "\ud83d"])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(st.lists(values, max_size=4), st.sampled_from([1, 1000]))
def test_any_json_values_come_back_as_they_were(column, characters):
    rows = [{"x": value} for value in column]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_file, "CHUNK_CHARACTERS", characters)
        assert read("a.jsonl", "\n".join(map(json.dumps, rows))) == rows


def test_json_columns_have_one_type_and_a_missing_field_is_null():
    rows = read("a.jsonl", '{"x": 1, "v": [1]}\n{"x": 0.5, "v": [0.5], "id": "7"}\n')
    assert same(rows, [{"x": 1.0, "v": [1.0], "id": None}, {"x": 0.5, "v": [0.5], "id": "7"}])


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ('1\t"Hi," she said\n2\t"Bye"\n', ['"Hi," she said', '"Bye"']),
        ('1\t"Bye"\n2\t"open\n', ['"Bye"', '"open']),
        ('1\t"Bye"\n2\t"a\tb"\n', ["Bye", "a\tb"]),
        ('1\t5" disk\n', ['5" disk']),
    ],
)
def test_a_tsv_gets_the_only_reading_of_its_quotes_that_works(content, column):
    assert [row["text"] for row in read("a.tsv", "id\ttext\n" + content)] == column


@pytest.mark.parametrize("codec", ["gz", "bz2", "zst", "lz4", "xz"])
def test_compressed_files_are_read_and_truncated_ones_refused(codec):
    name = f"a.tsv.{codec}"
    if codec == "xz":
        Path(name).write_bytes(lzma.compress(TSV.encode()))
    else:
        with pa.output_stream(name) as file:
            file.write(TSV.encode())
    assert same(read(name), ROWS)
    with pytest.raises(ValueError, match=f"{name}: it is truncated"):
        read(name, Path(name).read_bytes()[:-9])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("utf-16"), "not UTF-8.*Save it as UTF-8"),
        ("a.csv", "a,b".encode("utf-16-le"), "not UTF-8.*NUL"),
        ("a.csv", CSV.encode("cp1252"), "not UTF-8.*Caf"),
        ("a.csv", "a,b,a\n1,2,3\n", "2 columns are named 'a'"),
        ("a.csv", "a,b\n1,2\n3\n", "line 3 has 1 cells, but the header has 2"),
        ("a.csv", "a;b\n1;2\n3;4;5\n", "line 3 has 3 cells, but the header has 2"),
        ("a.csv", "text\nHi, you\nBye, you\n", "line 2 has 2 cells, but the header has 1"),
        ("a.csv", 'a,b\n1,"open\n2,x\n', "line 2 is not valid CSV"),
        ("a.csv", "1.5,2\n3,4\n", "line 1 holds only numbers"),
        ("a.csv", "Reviews,\nid,text\n1,a\n", "line 1 .* may be a title or the header"),
        ("a.csv", "Reviews of 2024\n\ntext\none\n", "line 1 .* may be a title or the header"),
        ("a.csv", "Sales, Europe\n\nid,text\n1,a\n", "line 1 .* may be a title or the header"),
        ("a.csv", "Sales\nid;text\n1;a\n", "line 1 .* may be a title or the header"),
        ("a.csv", "Who,,Sum,\nid,name,net,tax\n1,a,2,3\n", "line 1 .* may be a title or the header"),
        ("a.csv", "\n" * 30 + CSV, "first 20 lines hold no header"),
        ("a.tsv", 'id\ttext\n1\t"Hello"\n', "line 2 is in quotes that it does not need"),
        ("a.tsv", 'id\ttext\n1\t"a ""b"""\n2\t"cut', "line 3 is not valid CSV"),
        ("a.csv", b"a,b\n" + b"1\n" * 50_000 + b"\xff", "line 2 has 1 cells"),
        ("a.jsonl", JSONL[:-5], "line 2 is not valid JSON"),
        ("a.jsonl", JSONL + "[1]", "line 3 holds a list"),
        ("a.jsonl", "{}\n", "no columns"),
        ("a.jsonl", '{"a":' * 100_000, "line 1 is not valid JSON"),
        ("a.jsonl", '{"a":' * 40 + "1" + "}" * 40, "over the limit of 32 levels"),
        ("a.jsonl", "".join(f'{{"{n}": 1}}\n' for n in range(1100)), "1,100 different names"),
        ("a.csv.gz", CSV, "not what its name says"),
        ("a.xlsx", "x", "unknown ending"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_named_with_the_cause(name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(("name", "form"), [("a.csv", "x\n%s\n"), ("a.jsonl", '{"x": "%s"}\n')])
def test_a_long_line_is_read_up_to_the_limit(name, form, monkeypatch):
    long = "y" * 3_000_000
    assert read(name, form % long) == [{"x": long}]
    monkeypatch.setattr(text, "MAX_CHARACTERS", 10_000)
    with pytest.raises(ValueError, match="over the limit of 10,000 characters"):
        read(name)

import json

import pytest
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from mm_models.batch.outputs import harmless
from mm_models.data.load import load_conversations
from mm_models.data.rows import read_prompts
from tests.data.helpers import ASKED, answers, qa, seen, write, write_rows

TYPED = ["007", "NA", "None", "null", "1.50", "1e3", "True", "2024-01-02", "nan", "Grüße, 梨"]


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "tsv", "parquet"])
def test_answers_read_as_typed(folder, suffix):
    for values in (TYPED, ["007"], ["2024-01-02"]):
        file = write_rows(folder / f"rows.{suffix}", [qa(answer=value) for value in values])
        assert answers(load_conversations(file)) == values


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeffimage,question,answer\r\npear.jpg,What?,A pear.\r\n"),
        ("a.csv", "\n\nimage,question,answer\n\n,,\npear.jpg,What?,A pear.\n  \n"),
        ("a.csv", "image;question;answer\rpear.jpg;What?;A pear."),
        ("a.csv", "sep=;\nimage;question;answer;;\npear.jpg;What?;A pear.;;\n"),
        ("a.CSV", 'Image, QUESTION , Answer\npear.jpg, "What?", A pear. \n'),
        ("a.csv", ",image,question,answer\n0,.\\pear.jpg,What?,A pear.\n"),
        ("a.csv", "Fruit, 2024\nSource;Market\n\nimage;question;answer\npear.jpg;What?;A pear.\n"),
        ("a.csv", "File Name,Question,Answer\n\ufeffFile Name,Question,Answer\npear.jpg,What?,A pear.\n"),
        ("a.csv", "```csv\nimage,question,answer\npear.jpg,What?,A pear.\n```\n"),
        ("a.json", json.dumps({"version": 1, "data": [qa()]})),
        ("a.jsonl", f"\ufeff\r\n{json.dumps(qa())}\r\n\r\n"),
        ("a.jsonl", json.dumps([qa()], indent=1)),
        ("a.json", json.dumps({key.title(): value for key, value in qa().items()})),
        ("a.json", "\ufeff" + json.dumps(qa(), indent=1)),
    ],
)
def test_untidy_files_read_like_clean_ones(folder, name, content):
    assert seen(load_conversations(write(folder / name, content))) == [ASKED]


def test_json_numbers_keep_their_digits(folder):
    file = write(folder / "a.jsonl", '{"image": "pear.jpg", "question": "Price?", "answer": 1.50}')
    assert answers(load_conversations(file)) == ["1.50"]


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.text("a7,;\t|\"'\\\n é\u2028<>[]", min_size=1).map(str.strip).filter(bool),
    st.sampled_from(["csv", "tsv", "jsonl"]),
)
def test_any_answer_survives_a_file(folder, answer, suffix):
    assume(suffix != "tsv" or "\t" not in answer.partition("\n")[2])  # which looks like rows between stray quotes
    file = write_rows(folder / f"rows.{suffix}", [qa(answer=answer)] * 2)
    assert answers(load_conversations(file)) == [answer] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "image,text\npear.jpg,Grüße\n".encode() + b"pear.jpg,caf\xe9",
            'is not UTF-8 text.*encoding="cp1252"',
        ),
        ("a.csv", b'image,text\npear.jpg,"Open\npear.jpg,Shut\npear.jpg,12"', "line 2: A cell starts with a quote"),
        pytest.param("a.jsonl", b'{"a": ' * 100_000, "nested too deeply", id="deep lines"),
        pytest.param("a.json", b"[" * 100_000, "nested too deeply", id="deep document"),
        pytest.param("a.csv", b"messages\n" + b"[" * 100_000, "Expected a list", id="deep cell"),
        ("a.json", b'[{"image": "pear.jpg", "text": "Ripe"}', "line 1: Not valid JSON"),
        ("a.csv", b"image,text\n\npear.jpg,Ripe, green", r"row 1 \(line 3\): It has 3 cells"),
        ("a.csv", b"image,text,\npear.jpg,Ripe, green", "It has 3 cells"),
        ("a.csv", b'image,text\npear.jpg,"Ripe\npear.jpg,Green', "line 2: A cell starts with a quote"),
        ("a.csv", b"image,text,text\npear.jpg,a,b", "two columns named 'text'"),
        ("a.csv", b"image,text,Text\npear.jpg,a,b", "field 'text': The row also has 'Text'"),
        ("a.csv", b"image,text\n", "has no rows"),
        ("a.json", b"", "has no rows"),
        ("a.json", b'[\n{"a": 1}\n{"a": 2}]', "line 3: Not valid JSON"),
        ("a.jsonl", b'\n{"a": ', r"row 1 \(line 2\): Not valid JSON"),
        ("a.json", b"// Fruit\n[\n{}\n]", "line 1: Not valid JSON.*one list of rows"),
        ("a.json", b"[3]", "row 1: A row must be a JSON object"),
        ("a.parquet", b"PAR1", "as Parquet"),
        ("a.xlsx", b"PK", "as a workbook"),
        ("a.docx", b"PK", "ends in one of"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load_conversations(folder / name, "caption")


SAVED = [
    ("cp1252", "Café crème, 5 €, Grüße"),
    ("cp1252", "é"),
    ("cp1252", "El niño está aquí"),
    ("cp1252", "A “pear”"),
    ("cp1254", "Kırmızı bir ağaç"),  # noqa: RUF001
    ("cp1251", "Спелая груша лежит на столе"),
    ("cp932", "テーブルの上に梨があります"),
    ("gb18030", "桌子上有一个成熟的梨"),
    ("cp949", "탁자 위에 배가 있습니다"),
]


@pytest.mark.parametrize("suffix", ["csv", "json"])
@pytest.mark.parametrize(("encoding", "answer"), SAVED)
def test_a_code_page_must_be_named(folder, suffix, encoding, answer):
    content = (
        f"image;question;answer\npear.jpg;What?;{answer}\n"
        if suffix == "csv"
        else json.dumps([qa(answer=answer)], ensure_ascii=False)
    )
    (file := folder / f"rows.{suffix}").write_bytes(content.encode(encoding))
    with pytest.raises(ValueError, match=r'is not UTF-8 text.*encoding="cp1252"'):
        load_conversations(file)
    assert answers(load_conversations(file, encoding=encoding)) == [answer]
    assert answers(load_conversations(write(file, content), encoding=encoding)) == [answer]  # Unicode stays Unicode


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_wide_unicode(folder, encoding):
    (folder / "rows.csv").write_bytes("image\tquestion\tanswer\r\npear.jpg\tWhat?\tGrüße\r\n".encode(encoding))
    assert answers(load_conversations(folder / "rows.csv")) == ["Grüße"]


def test_a_late_accent_and_a_very_long_line(folder):
    rows = "image,question,answer\n" + "pear.jpg,What?,A pear.\n" * 400
    (folder / "rows.csv").write_bytes(f"{rows}pear.jpg,What?,Café".encode("cp1252"))
    with pytest.raises(ValueError, match="not UTF-8"):
        next(read_prompts(folder / "rows.csv"))
    assert answers(load_conversations(write(folder / "rows.csv", f"prompt,answer\nab,{'梨' * 20_000}"))) == [
        "梨" * 20_000
    ]


@pytest.mark.parametrize("typed", [['"Open', "Shut", '12"'], ['"Hi" she said', "x"], ["x", '"Open', "y"]])
@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_a_stray_quote_joins_no_rows(folder, typed, delimiter):
    lines = ["image|prompt|answer", *(f"pear.jpg|What?|{cell}" for cell in typed)]
    file = write(folder / "rows.csv", "\n".join(lines).replace("|", delimiter))
    with pytest.raises(ValueError, match=r"line [23]: A cell starts with a quote"):
        list(read_prompts(file))


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("'=-+@5a ", min_size=1).map(str.strip).filter(bool))
@example("- a pear")
@example("'=1")
def test_a_batch_runs_protective_apostrophe_is_no_part_of_the_text(folder, answer):
    ours = write_rows(folder / "ours.csv", [qa(answer=harmless(answer), error="")])
    assert answers(load_conversations(ours)) == [answer]
    assert answers(load_conversations(write_rows(folder / "theirs.csv", [qa(answer=answer)]))) == [answer]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.lists(st.none() | st.booleans() | st.integers() | st.text('a"\\é]\n\U0001f350'), max_size=3), max_size=4
    ),
    st.integers(1, 40),
    st.sampled_from([None, 1]),
)
def test_a_json_list_is_read_the_same_wherever_its_chunks_end(folder, monkeypatch, values, chunk, indent):
    monkeypatch.setattr("mm_models.data.json_files.CHUNK", chunk)
    rows = [{"prompt": "Hi", "values": value} for value in values]
    assert [row.columns for row in read_prompts(write(folder / "a.json", json.dumps(rows, indent=indent)))] == rows

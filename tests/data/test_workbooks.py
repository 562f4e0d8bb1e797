import datetime

import openpyxl
import pytest

from mm_models.data.load import load_conversations
from tests.data.helpers import ASKED, answers, seen, write

HEADER = ["Image", "Question", "Answer"]


def workbook(path, merge=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if merge:
        sheet.merge_cells(merge)
    book.save(path)
    return path


def test_cells_read_as_excel_shows_them_unformatted(folder):
    values = {"007": "007", 7: "7", 0.1 + 0.2: "0.3", True: "TRUE", datetime.date(2024, 1, 2): "2024-01-02", "梨": "梨"}
    file = workbook(folder / "rows.xlsx", Sheet=[HEADER, *(["pear.jpg", "What?", value] for value in values)])
    with pytest.warns(UserWarning, match="line 4: Dates and numbers are read without their cell's format"):
        assert answers(load_conversations(file)) == list(values.values())


def test_a_cover_a_title_an_offset_and_merged_cells(folder):
    table = [["Fruit"], [], [None, *HEADER], [None, "pear.jpg", "What?", "A pear."], [None, None, "What?", "A pear."]]
    file = workbook(folder / "rows.xlsx", "B4:B5", Notes=[["Source", "The market"]], Fruit=table)
    write(folder / "~$rows.xlsx", "Excel's lock")
    assert seen(load_conversations(file)) == seen(load_conversations(folder)) == [ASKED] * 2


def test_sheets_are_splits(folder):
    def sheets(*names):
        return workbook(folder / "rows.xlsx", **{name: [HEADER, ["pear.jpg", "What?", name]] for name in names})

    file = sheets("Test", "Training")
    assert answers(load_conversations(file)) == ["Training"]
    assert (
        answers(load_conversations(file, split="test")) == answers(load_conversations(folder, split="test")) == ["Test"]
    )
    with pytest.raises(ValueError, match="Set `split` to one of: May, June"):
        load_conversations(sheets("May", "June"))
    assert answers(load_conversations(file, split="June")) == ["June"]
    with pytest.raises(ValueError, match="no split 'test'"):
        load_conversations(sheets("Sheet"), split="test")


def test_a_bad_cell_is_named_by_its_line_in_the_sheet(folder):
    file = workbook(folder / "rows.xlsx", Sheet=[[], HEADER, ["pear.jpg", "What?", "#N/A"]])
    with pytest.raises(ValueError, match=r"rows\.xlsx, row 1 \(line 3\), field 'Answer': It is empty"):
        load_conversations(file)

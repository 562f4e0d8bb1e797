import datetime

import openpyxl
import pytest

from mm_models.data.load import load_conversations
from mm_models.data.rows import read_prompts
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


DAY = datetime.datetime(2024, 1, 2, 14, 5, 9)
SHOWN = [
    ("007", "General", "007"),
    (7, "General", "7"),
    (0.1 + 0.2, "General", "0.3"),
    (True, "General", "TRUE"),
    (0.15, "0%", "15%"),
    (0.12345, "0.00%", "12.35%"),
    (2134, "00000", "02134"),
    (2.675, "0.00", "2.68"),
    (2.5, "0", "3"),
    (0.5, "#.0#", ".5"),
    (-0.001, "0.0", "0.0"),
    (-1234567.5, "#,##0.00", "-1,234,567.50"),
    (5, '0" kg"', "5 kg"),
    (5, '0"%"', "5%"),
    (3.5, "#,##0.00\\ [$€-407]", "3.50 €"),
    (-5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($5.00)"),
    (1200, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$1,200.00"),
    (DAY.date(), "mm-dd-yy", "2024-01-02"),
    (DAY.date(), "DD.MM.YYYY", "02.01.2024"),
    (DAY.date(), "[$-409]mmmm\\ d\\,\\ yyyy;@", "January 2, 2024"),
    (DAY, "m/d/yy h:mm:ss", "1/2/24 14:05:09"),
    (DAY.time(), "h:mm AM/PM", "2:05 PM"),
]


def formatted(folder, *cells):
    file = workbook(folder / "rows.xlsx", Sheet=[HEADER, *(["pear.jpg", "What?", cell[0]] for cell in cells)])
    book = openpyxl.load_workbook(file)
    for line, cell in enumerate(cells, 2):
        book.active.cell(line, 3).number_format = cell[1]
    book.save(file)
    return file


def test_cells_read_as_excel_shows_them(folder):
    assert answers(load_conversations(formatted(folder, *SHOWN))) == [text for *_, text in SHOWN]


@pytest.mark.parametrize(
    "cell",
    [(1.5, "# ?/?"), (12345, "0.00E+00"), (12345, "0,"), (5, "[>9]0;0.0"), (DAY, "[$-407]d. mmmm yyyy")],
    ids=str,
)
def test_a_format_that_we_cannot_spell_is_refused_where_it_is_used(folder, cell):
    file = formatted(folder, cell)
    with pytest.raises(ValueError, match=r"field 'Answer': Cannot tell how.*Save the sheet as CSV"):
        load_conversations(file)
    assert [row.error for row in read_prompts(file)] == [None]


def test_numbers_are_refused_where_the_file_type_hides_their_format(folder):
    file = formatted(folder, ("7", "General"), (0.15, "0%")).rename(folder / "rows.ods")
    with pytest.raises(ValueError, match=r"^[^\n]*row 2 .*shows 0\.15\. Save it as \.xlsx"):
        load_conversations(file)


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

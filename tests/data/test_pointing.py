import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from mm_models.data.load import load_conversations
from tests.data.helpers import PEAR, answers, load, pointing, qa, save_picture, write_rows


@pytest.mark.parametrize(
    "points", [[10, 15], {"x": 10, "y": 15}, [{"x": 10.0, "y": 15}], {"x": [10], "y": [15]}, "[(10, 15)]"]
)
def test_ways_to_write_a_point(folder, points):
    data = load(write_rows(folder / "rows.jsonl", [pointing(points)]))
    assert answers(data) == ['<point x="25.0" y="75.0" alt="pips">pips</point>']


def test_points_count_on_the_upright_picture(folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_picture(folder / "pear.jpg", PEAR, exif=exif)
    data = load(write_rows(folder / "rows.jsonl", [pointing([[10, 30]])]))
    assert answers(data) == ['<point x="50.0" y="75.0" alt="pips">pips</point>']


@pytest.fixture
def points_file(folder):
    save_picture(folder / "table.jpg", (640, 480))
    return lambda *rows: write_rows(folder / "rows.jsonl", [pointing(row) | {"image": "table.jpg"} for row in rows])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("unit", "point"),
    [
        ("pixels", [320, 120]),
        ("percent", [50, 25]),
        ("fraction", [0.5, 0.25]),
        ("thousandths", [500, 250]),
    ],
)
def test_points_in_each_unit(points_file, unit, point):
    data = load_conversations(points_file([point]), point_unit=unit)
    assert answers(data) == ['<point x="50.0" y="25.0" alt="pips">pips</point>']


def test_pixmo_points_count_in_percent(folder):
    row = {"image_url": "pear.jpg", "image_sha256": "0f", "label": "pips", "collection_method": "pointing"}
    file = write_rows(folder / "rows.jsonl", [row | {"points": [{"x": 25, "y": 15}]}])
    assert answers(load_conversations(file)) == ['<point x="25.0" y="15.0" alt="pips">pips</point>']
    with pytest.raises(ValueError, match=r"counts in percent\. Leave `point_unit` out"):
        load(file)


def test_bare_numbers_need_their_unit(points_file):
    for point in ([25, 50], [320, 120]):
        with pytest.raises(ValueError, match="Set `point_unit` to one of: pixels, fraction, percent"):
            load_conversations(points_file([point]))
    assert answers(load_conversations(points_file([]))) == ["There are none."]
    with pytest.raises(ValueError, match=r"\(320, 120\) is outside.*100x100 in percent.*point_unit"):
        load_conversations(points_file([[320, 120]]), point_unit="percent")
    with pytest.raises(ValueError, match="Unknown point_unit 'inches'"):
        load_conversations(points_file([[1, 1]]), point_unit="inches")


def test_boxes_are_kept_in_percent(folder):
    boxed = {"image": "pear.jpg", "label": "pips", "boxes": [[0, 10, 20, 20]]}
    data = load(write_rows(folder / "rows.csv", [boxed, boxed | {"points": [[4, 18]]}, qa()]))
    assert list(data["boxes"]) == [[[0, 50, 50, 100]], [[0, 50, 50, 100]], None]
    assert load_conversations(data).to_list() == data.to_list()
    assert [answer[:24] for answer in answers(data)[:2]] == ['<point x="25.0" y="75.0"', '<point x="10.0" y="90.0"']
    with pytest.raises(ValueError, match=r"field 'boxes': A box is .* not a corner and a size"):
        load(write_rows(folder / "rows.csv", [boxed | {"boxes": [[30, 10, 5, 5]]}]))


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 40), st.integers(0, 20))
def test_every_unit_gives_the_same_answer(folder, x, y):
    written = {
        "pixels": [x, y],
        "fraction": [x / 40, y / 20],
        "percent": [2.5 * x, 5 * y],
        "thousandths": [25 * x, 50 * y],
    }
    found = {
        answers(load_conversations(write_rows(folder / "rows.jsonl", [pointing(point)]), point_unit=unit))[0]
        for unit, point in written.items()
    }
    assert found == {f'<point x="{2.5 * x:.1f}" y="{5 * y:.1f}" alt="pips">pips</point>'}

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mm_models.processing.points import Point, draw_points, format_points, parse_points

seeded = settings(derandomize=True, deadline=None, max_examples=150)
MARKUP = ['"', "<", ">", "&", "&amp;", "&quot;", "</point>", "<point", ' x="1" y="2"', ' alt="', "x1=", "\n", " ", "a"]
labels = st.text() | st.lists(st.sampled_from(MARKUP)).map("".join)


@st.composite
def sizes_and_points(draw):
    size = draw(st.tuples(st.integers(1, 5000), st.integers(1, 5000)))
    return size, draw(st.lists(st.tuples(st.floats(0, size[0]), st.floats(0, size[1])), max_size=12))


@pytest.mark.parametrize(
    ("points", "label", "expected"),
    [
        ([], "dog", "There are none."),
        ([(83, 702)], "dog", '<point x="41.5" y="70.2" alt="dog">dog</point>'),
        ([(-0.0, 1000)], "Al's & co", '<point x="0.0" y="100.0" alt="Al\'s & co">Al\'s & co</point>'),
        (
            [(160.2, 330), (20, 900), (20.01, 255)],
            "cups",
            '<points x1="10.0" y1="25.5" x2="10.0" y2="90.0" x3="80.1" y3="33.0" alt="cups">cups</points>',
        ),
    ],
)
def test_points_are_written_in_percent_and_sorted(points, label, expected):
    assert format_points(points, label, (200, 1000)) == expected


@pytest.mark.parametrize("point", [(-1, 5), (5, 10.5), (21, 5), (float("nan"), 5), (5, float("inf"))])
def test_a_point_outside_the_picture_is_refused(point):
    with pytest.raises(ValueError, match="outside the picture, which is 20x10"):
        format_points([point], "dog", (20, 10))


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("There are none.", []),
        ('It is <point x=" 50"\n y="25.0" alt="dog">the dog</point>.', [(100, 100, "dog")]),
        ('<points x1="100.1" y1="5" x2="100" y2="0" x3="5" y3="101" alt="a">a</points>', [(200, 0, "a")]),
        (
            '<point x="50" y="50" alt="a">a</point> and <point x="25" y="25">b</point>',
            [(100, 200, "a"), (50, 100, "b")],
        ),
        ('<point x="50" y="50" alt="the "A" key">the "A" key</point>', [(100, 200, 'the "A" key')]),
        ('<points x1="50" y1="50" x2="25" y2="2', [(100, 200, "")]),
        ('<point x="-5" y="5" alt="a">a</point> x="50" y="50"', [(100, 200, "")]),
    ],
)
def test_answers_are_read_as_models_write_them(answer, expected):
    assert parse_points(answer, (200, 400)) == [Point(*point) for point in expected]


@pytest.mark.parametrize("unit", ["<point ", 'alt="', 'x="', "x1", "1", " ", ">", "&"])
def test_a_runaway_answer_is_read(unit):
    answer = f'<point x="{unit * 200_000}<point x="50" y="50" alt="a">a</point>'
    assert parse_points(answer, (2, 4)) == [Point(1, 2, "a")]


@seeded
@given(sizes_and_points(), labels)
def test_points_and_label_survive_a_round_trip(case, label):
    size, points = case
    answer = format_points(points, label, size)
    parsed = parse_points(f"Counting the {answer} shows a total of {len(points)}.", size)
    assert [point.label for point in parsed] == [label] * len(points)
    assert parsed == sorted(parsed)
    assert format_points(parsed, label, size) == answer
    for x, y in points:  # within half of the last decimal
        assert min(max(abs(p.x - x) / size[0], abs(p.y - y) / size[1]) for p in parsed) <= 0.0005 + 1e-12


@seeded
@given(labels)
def test_any_text_gives_only_points_inside_the_picture(answer):
    assert all(0 <= point.x <= 30 and 0 <= point.y <= 20 for point in parse_points(answer, (30, 20)))


@pytest.mark.parametrize("colour", ["white", "black", "deeppink"])
@pytest.mark.parametrize("side", [120, 1200])
def test_markers_show_on_any_background_and_grow_with_the_picture(colour, side):
    picture = Image.new("RGB", (2 * side, side), colour)
    drawn = draw_points(picture, [Point(side * 1.5, side / 4, "a")])
    rows, columns = np.nonzero((np.asarray(drawn) != np.asarray(picture)).any(-1))
    assert (columns.mean(), rows.mean()) == pytest.approx((side * 1.5, side / 4), abs=1)
    assert side / 20 < np.ptp(rows) < side / 10
    assert len(picture.getcolors()) == 1


def test_markers_go_on_the_upright_picture_from_any_source():
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("L", (60, 30)).save(file, "JPEG", exif=exif)
    drawn = draw_points(file.getvalue(), [(10, 50)])
    assert (drawn.size, drawn.getpixel((10, 50)), drawn.getpixel((10, 10))) == ((30, 60), (255, 20, 147), (0, 0, 0))

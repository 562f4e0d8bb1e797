import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mm_models.generation.contact_sheet import contact_sheet

SIZES = st.lists(st.tuples(st.integers(1, 400), st.integers(1, 40)), min_size=1, max_size=5)


def ink(sheet):
    """The pixels of the labels: the images below are pure red, and the paper is white."""
    pixels = np.asarray(sheet)
    return int((pixels[..., 0] < 255).sum())


@settings(max_examples=25)
@given(SIZES, st.none() | st.integers(1, 6))
def test_no_image_or_label_is_covered_or_cut(sizes, columns):
    images, label = [Image.new("RGB", size, "red") for size in sizes], f"seed {2**62} gy"
    sheet = contact_sheet(images, [label] * len(images), columns)
    assert (np.asarray(sheet) == (255, 0, 0)).all(-1).sum() == sum(width * height for width, height in sizes)
    roomy = contact_sheet([max(images, key=lambda image: image.width)] * 4, [label, "", "", ""])
    assert ink(sheet) == len(images) * ink(roomy) > 0

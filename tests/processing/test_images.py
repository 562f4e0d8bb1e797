import base64
import io
import threading
import unicodedata
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from PIL import Image

from mm_models import read_picture
from tests.conversations import WIDE
from tests.processing.profiles import DISPLAY_P3, SRGB

GREY = np.arange(0, 240, 4, dtype=np.uint8).reshape(6, 10)


def same(found, wanted):
    return found.mode == "RGB" and np.array_equal(np.asarray(found), np.asarray(wanted.convert("RGB")))


@pytest.fixture
def routes(tmp_path):
    """path -> every way to hand that file over."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def routes(path):
        content = path.read_bytes()
        records = [{"bytes": content, "path": None}, {"bytes": None, "path": str(path)}]
        urls = [f"data:image/png;base64,{base64.b64encode(content).decode()}", path.as_uri()]
        served = f"http://127.0.0.1:{server.server_port}/{path.name}"
        return [path, str(path), content, io.BytesIO(content), *records, *urls, served, Image.open(path)]

    yield routes
    server.shutdown()
    server.server_close()


def writing_on_nothing(mode):
    alpha = Image.fromarray(np.where(GREY < 100, 255, 0).astype(np.uint8))
    if mode == "P":
        image = Image.fromarray((GREY >= 100).astype(np.uint8)).convert("P")
        image.putpalette([0] * 6)
        image.info["transparency"] = 1
        return image
    image = Image.new(mode, alpha.size, 0)
    image.putalpha(alpha)
    return image


ON_WHITE = Image.fromarray(np.where(GREY < 100, 0, 255).astype(np.uint8))
SIDEWAYS = Image.Exif()
SIDEWAYS[0x0112] = 6
FILES = {
    "exif.png": (WIDE.transpose(Image.Transpose.ROTATE_90), {"exif": SIDEWAYS}, WIDE),
    "rgba.png": (writing_on_nothing("RGBA"), {}, ON_WHITE),
    "la.png": (writing_on_nothing("LA"), {}, ON_WHITE),
    "palette.png": (writing_on_nothing("P"), {}, ON_WHITE),
    "deep.png": (Image.fromarray(GREY.astype(np.uint16) * 257), {}, Image.fromarray(GREY)),
    "float.tiff": (Image.fromarray(GREY.astype(np.float32) / 255), {}, Image.fromarray(GREY)),
    "plain.bmp": (WIDE, {}, WIDE),
    "lossless.webp": (WIDE, {"lossless": True}, WIDE),
    "bits.png": (ON_WHITE.convert("1"), {}, ON_WHITE),
    "moving.gif": (ON_WHITE, {"save_all": True, "append_images": [Image.fromarray(GREY)]}, ON_WHITE),
}


@pytest.mark.parametrize("file", FILES)
def test_a_file_gives_the_right_pixels_by_every_route(routes, tmp_path, file):
    image, options, wanted = FILES[file]
    image.save(tmp_path / file, **options)
    assert all(same(read_picture(source), wanted) for source in routes(tmp_path / file))


@pytest.mark.parametrize(("file", "mode"), [("cmyk.jpg", "CMYK"), ("small.avif", "RGB")])
def test_lossy_formats_keep_their_colour(routes, tmp_path, file, mode):
    Image.new("RGB", (16, 16), (200, 40, 90)).convert(mode).save(tmp_path / file)
    for source in routes(tmp_path / file):
        assert np.abs(np.asarray(read_picture(source)).astype(int) - (200, 40, 90)).max() <= 4


def test_a_sideways_jpeg_is_turned_once(routes, tmp_path):
    WIDE.save(tmp_path / "photo.jpg", exif=SIDEWAYS)
    assert {read_picture(read_picture(source)).size for source in routes(tmp_path / "photo.jpg")} == {WIDE.size[::-1]}


@pytest.mark.parametrize("size", [(1, 1), (5, 3), (1, 5000), (3, 4)])
def test_arrays_and_tensors_are_scaled_once_and_keep_their_shape(size):
    levels = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    tensor = torch.from_numpy(levels).permute(2, 0, 1)
    for source in (levels, levels / 255, levels.astype(np.uint16) * 257, tensor, tensor / 255):
        assert same(read_picture(source), Image.fromarray(levels))


def test_a_bad_file_is_named_with_the_cause(tmp_path):
    WIDE.save(whole := io.BytesIO(), "PNG")
    heic = b"\0\0\0\x18ftypheic" + bytes(40)
    for content, cause in [
        (b"", "empty"),
        (whole.getvalue()[:900], "truncated"),
        (b"Hello", "not a picture"),
        (heic, ""),
    ]:
        (tmp_path / "bad.png").write_bytes(content)
        with pytest.raises(ValueError, match=rf"bad\.png.*{cause}"):
            read_picture(tmp_path / "bad.png")
    with pytest.raises(FileNotFoundError, match=r"absent\.png"):
        read_picture(str(tmp_path / "absent.png"))


def test_heic_without_its_package_names_the_package(monkeypatch):
    monkeypatch.setattr(Image, "ID", [kind for kind in Image.ID if kind != "HEIF"])
    with pytest.raises(ValueError, match="pillow-heif"):
        read_picture(b"\0\0\0\x18ftypheic" + bytes(40))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("limit", [8000, 100])
def test_too_many_pixels_are_refused_before_decoding(monkeypatch, limit):
    WIDE.save(file := io.BytesIO(), "PNG")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    with pytest.raises(ValueError, match="limit"):
        read_picture(file.getvalue()[:200])  # decoding would say "truncated"


def test_a_lower_pixel_limit_is_checked_before_decoding():
    WIDE.save(file := io.BytesIO(), "PNG")
    assert read_picture(file, max_pixels=WIDE.width * WIDE.height).size == WIDE.size
    with pytest.raises(ValueError, match="over the limit of 100 pixels"):
        read_picture(file.getvalue()[:200], max_pixels=100)
    WIDE.save(icon := io.BytesIO(), "ICO")  # Pillow decodes one as it opens it
    with pytest.raises(ValueError, match="not a picture in a known format"):
        read_picture(icon, max_pixels=100)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("bits", [8, 10, 12])
def test_a_sensors_values_in_a_16_bit_file_are_not_black(routes, tmp_path, bits, suffix):
    Image.fromarray((GREY / 255 * (2**bits - 1)).round().astype(np.uint16)).save(file := tmp_path / f"a.{suffix}")
    with pytest.warns(UserWarning, match=f"read as {bits}-bit"):
        assert all(same(read_picture(source), Image.fromarray(GREY)) for source in routes(file))


@pytest.mark.parametrize(
    "values",
    [255 - GREY, (255 - GREY).astype(np.uint16) * 257, (255 - GREY) / np.float32(255)],
    ids=["8", "16", "float"],
)
def test_a_tiff_whose_zero_is_white(routes, tmp_path, values):
    Image.fromarray(values).save(file := io.BytesIO(), "TIFF")
    photometric = b"\x06\x01\x03\x00\x01\x00\x00\x00"  # the tag, its type and its count
    (tmp_path / "a.tiff").write_bytes(file.getvalue().replace(photometric + b"\x01", photometric + b"\x00"))
    assert all(same(read_picture(source), Image.fromarray(GREY)) for source in routes(tmp_path / "a.tiff"))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_display_p3_is_converted_once(routes, tmp_path, mode):
    stored = Image.new("RGB", (4, 4), (234, 51, 35))  # sRGB's pure red
    (stored.quantize() if mode == "P" else stored.convert(mode)).save(tmp_path / "a.png", icc_profile=DISPLAY_P3)
    for source in routes(tmp_path / "a.png"):
        assert same(read_picture(source, use_profile=False), stored)
        converted = read_picture(source)
        assert np.abs(np.asarray(converted).astype(int) - (255, 0, 0)).max() <= 2
        assert same(read_picture(converted), converted)


@pytest.mark.parametrize("profile", [SRGB, b"damaged"], ids=["sRGB", "damaged"])
def test_a_profile_that_says_nothing_changes_no_pixel(profile):
    WIDE.save(file := io.BytesIO(), "PNG", icc_profile=profile)
    assert same(read_picture(file), WIDE)


def test_a_name_is_found_in_either_spelling_of_its_accent(tmp_path):
    WIDE.save(tmp_path / unicodedata.normalize("NFD", "café noir.png"))
    for source in (tmp_path / "café noir.png", f"{tmp_path.as_uri()}/café noir.png"):
        assert same(read_picture(source), WIDE)

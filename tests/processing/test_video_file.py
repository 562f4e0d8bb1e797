import socket
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mm_models.errors import InputError
from mm_models.processing import video_file
from mm_models.processing.video_file import open_video
from tests.videos import number_of, numbered, write_video

REORDERED = {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
KINDS = {
    "h264.mp4": REORDERED,
    "h264.mkv": REORDERED,
    "h264.mts": REORDERED,
    "h264.flv": {},
    "fragmented.mp4": {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc.mov": {"codec": "libx265", "x265-params": "log-level=none:pools=none"},
    "vp9.webm": {"codec": "libvpx-vp9"},
    "recorded.webm": {"codec": "libvpx", "muxing": {"live": "1"}},  # as browsers record: no duration and no index
    "mpeg4.avi": {"codec": "mpeg4", "bf": "2"},
    "mpeg2.mpg": {"codec": "mpeg2video", "bf": "2", "sc_threshold": "1000000000"},
    "wmv2.wmv": {"codec": "wmv2"},
    "animated.gif": {"codec": "gif"},
}


def frames(source, indices, **limits):
    with open_video(source, **limits) as video:
        return list(video.frames(indices))


@pytest.mark.parametrize("name", KINDS)
def test_any_choice_of_frames_is_exact(name, tmp_path):
    path = write_video(tmp_path / name, 60, 25, **KINDS[name])
    with open_video(path) as video:
        assert (video.total, video.rate) == (60, 25)

    @settings(max_examples=8)
    @given(st.sets(st.integers(0, 59), min_size=1, max_size=6).map(sorted))
    def check(indices):
        assert list(map(number_of, frames(path, indices))) == indices

    check()
    assert list(map(number_of, frames(path.read_bytes(), range(60)))) == list(range(60))


def test_only_the_packets_from_a_frames_keyframe_on_are_decoded(tmp_path, monkeypatch):
    path = write_video(tmp_path / "long.mp4", 600, bf="0", sc_threshold="0")
    sizes = []
    monkeypatch.setattr(video_file.VideoFile, "check_size", lambda _, *size: sizes.append(size))
    assert list(map(number_of, frames(path, [0, 302, 599]))) == [0, 302, 599]
    assert len(sizes) == 1 + 1 + 3 + 12  # the header's, and those after the keyframes 0, 300 and 588


def test_a_varying_rate_is_sampled_by_time(tmp_path):
    """As in a screen recording: ten frames in the first second, and then a still until the ninth."""
    path = write_video(tmp_path / "screen.mkv", times=[*range(0, 1000, 100), *range(9000, 10000, 100)])
    with open_video(path) as video:
        assert (video.total, video.rate) == (20, 2)
    assert list(map(number_of, frames(path, [0, 4, 10, 17, 19]))) == [2, 9, 9, 9, 17]


def test_frames_that_an_edit_hides_are_left_out(tmp_path):
    path = write_video(tmp_path / "trimmed.mp4", times=list(range(-500, 1500, 100)))
    with open_video(path) as video:
        assert video.total == 15
    assert list(map(number_of, frames(path, [0, 14]))) == [5, 19]


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (-90, False), (180, False), (0, True), (90, True)])
def test_a_phones_clip_is_upright(degrees, mirrored, tmp_path):
    path = write_video(tmp_path / "phone.mov", prepare=lambda it: it.set_display_rotation(degrees, hflip=mirrored))
    shown = np.rot90(numbered(5), degrees // 90)
    shown = shown[:, ::-1] if mirrored else shown
    assert np.abs(np.asarray(frames(path, [0, 5])[1], dtype=int) - shown).mean() < 10


def test_wide_pixels_become_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert frames(write_video(tmp_path / "dvd.mp4", prepare=widen), [0])[0].size == (120, 32)


@pytest.mark.parametrize("name", ["index-last.mp4", "index-first.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize("share", [0.01, 0.7])
def test_a_truncated_file_is_refused_on_opening(name, share, tmp_path):
    muxing = {"movflags": "faststart"} if "first" in name else {}
    content = write_video(tmp_path / name, 200, codec="mpeg4", muxing=muxing).read_bytes()
    with pytest.raises(InputError, match="cut short"), open_video(content[: int(len(content) * share)]):
        pass


def test_what_is_no_video_is_named(tmp_path):
    with av.open(str(tmp_path / "song.m4a"), "w") as container:
        stream = container.add_stream("aac", 8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((2, 4096), np.float32), "fltp", "stereo")
        silence.sample_rate = 8000
        container.mux([*stream.encode(silence), *stream.encode()])
    Image.new("RGB", (8, 8)).save(tmp_path / "picture.png")
    (tmp_path / "empty.mp4").touch()
    for name, cause in {"song.m4a": "no video track", "picture.png": "known format", "empty.mp4": "is empty"}.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            frames(tmp_path / name, [0])
    with pytest.raises(FileNotFoundError, match=r"video .*absent\.mp4"):
        frames(tmp_path / "absent.mp4", [0])


@pytest.mark.parametrize("recognised", [True, False])
def test_a_playlist_opens_no_other_file_or_address(recognised, tmp_path, monkeypatch):
    """Also where only FFmpeg sees that it is one."""
    if not recognised:
        monkeypatch.setattr(video_file, "PLAYLIST_STARTS", ())
    monkeypatch.chdir(tmp_path)
    other = write_video(tmp_path / "other.ts")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/other.ts"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
        for text in (hls.format(other), hls.format(address), "ffconcat version 1.0\nfile other.ts\n"):
            for name in ("list.m3u8", "list.mp4"):
                (tmp_path / name).write_text(text)
                with pytest.raises(InputError, match="playlist" if recognised else "known format"):
                    frames(tmp_path / name, [0])
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_video_past_a_limit_is_refused_before_it_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(video_file.VideoFile, "chosen", None)
    path = write_video(tmp_path / "clip.mp4")
    with pytest.raises(InputError, match="80x32 is over the limit of 2,000 pixels"):
        frames(path, [0], max_pixels=2000)
    with pytest.raises(InputError, match=r"lasts 5\.0 hours, but the limit is 4"):
        frames(write_video(tmp_path / "long.mkv", times=[0, 5 * 3600_000]), [0])
    for limit, value, cause in [("MAX_DECODED_PIXELS", 9000, "keyframes are so far"), ("MAX_PACKETS", 20, "over 20")]:
        monkeypatch.setattr(video_file, limit, value)
        with pytest.raises(InputError, match=cause):
            frames(path, [9, 19, 29])


def test_damage_anywhere_gives_frames_or_a_refusal(tmp_path):
    contents = [write_video(tmp_path / name).read_bytes() for name in ("a.mp4", "a.mkv", "a.avi")]

    @settings(max_examples=60)
    @given(st.sampled_from(contents), st.floats(0, 1), st.binary(min_size=1, max_size=8))
    def check(content, place, noise):
        at = int(place * len(content))
        try:
            with open_video(content[:at] + noise + content[at + len(noise) :]) as video:
                assert len(list(video.frames([0, video.total - 1]))) == 2
        except InputError as error:
            assert "Cannot read the video" in str(error)

    check()


@pytest.mark.exhaustive
def test_hdr_is_mapped_to_srgb(tmp_path):
    """Read as if it were sRGB, BT.2020's colours are pale."""

    def as_hlg(stream):
        context = stream.codec_context
        context.color_trc, context.color_primaries, context.colorspace = 18, 9, 9

    plain, mapped = (frames(write_video(tmp_path / "a.mp4", 2, prepare=it), [1])[0] for it in (None, as_hlg))
    assert number_of(mapped) == 1
    red, green, _ = mapped.getpixel((10, 28))
    assert red > green + 100
    assert mapped.getpixel((10, 28)) != plain.getpixel((10, 28))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_sound_that_outlasts_the_frames_is_no_damage(name, tmp_path):
    with av.open(str(tmp_path / name), "w") as container:
        sound = container.add_stream("aac", 8000)
        stream = container.add_stream("libx264", 10, {"bf": "0"}, width=80, height=32)
        for index in range(20):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(numbered(index), "rgb24")))
        silence = av.AudioFrame.from_ndarray(np.zeros((2, 5 * 8000), np.float32), "fltp", "stereo")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux([*stream.encode(), *sound.encode(silence), *sound.encode()])
    with open_video(tmp_path / name) as video:
        assert video.total == 20
        assert list(map(number_of, video.frames([0, 19]))) == [0, 19]

"""An ICC profile like the one in an iPhone's photographs."""

import struct

from PIL import ImageCms


def with_primaries(primaries):
    """sRGB's profile, whose curve Display P3 shares, with other primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 2**16) for value in xyz))
    return bytes(profile)


SRGB = with_primaries({})
DISPLAY_P3 = with_primaries(
    {b"rXYZ": (0.5151, 0.2412, -0.0011), b"gXYZ": (0.2920, 0.6922, 0.0419), b"bXYZ": (0.1571, 0.0666, 0.7841)}
)

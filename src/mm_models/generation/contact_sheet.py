"""Several drawings as one image."""

import math
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

GAP = 8
SMALLEST_FONT, IMAGE_WIDTH_IN_FONTS = 12, 28


def contact_sheet(images: Sequence[Image.Image], labels: Sequence[str], columns: int | None = None) -> Image.Image:
    """Row by row, each image unscaled and above its one-line label. Without `columns`, the sheet is near a square."""
    columns = columns or math.ceil(math.sqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    image_width, image_height = max(image.width for image in images), max(image.height for image in images)
    font_size = max(SMALLEST_FONT, image_width // IMAGE_WIDTH_IN_FONTS)
    font = ImageFont.load_default(font_size)
    cell_width = max(image_width, *(math.ceil(font.getbbox(label)[2]) for label in labels)) + GAP
    cell_height = image_height + font_size * 3 // 2 + GAP

    sheet = Image.new("RGB", (columns * cell_width - GAP, rows * cell_height - GAP), "white")
    pen = ImageDraw.Draw(sheet)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        left, top = index % columns * cell_width, index // columns * cell_height
        sheet.paste(image, (left, top))
        pen.text((left, top + image_height + font_size // 8), label, "black", font)
    return sheet

"""Simple pictures with their descriptions, which are model-written, for trying a head on images."""

from collections.abc import Iterator

from PIL import Image, ImageDraw

from jspec.text.conversations import Messages

SIDE = 256
COLOURS = (("red", "blue", "white"), ("green", "yellow", "black"), ("purple", "orange", "grey"))


def pictured_questions() -> Iterator[tuple[Messages, str]]:
    for circle, square, ground in COLOURS:
        image = Image.new("RGB", (SIDE, SIDE), ground)
        draw = ImageDraw.Draw(image)
        draw.ellipse((16, 16, 120, 120), circle)
        draw.rectangle((136, 136, 240, 240), square)
        parts = [
            {"type": "image", "image": image},
            {"type": "text", "text": "Describe this image."},
        ]
        answer = (
            f"The image shows two shapes on a {ground} background. A {circle} circle is in the "
            f"upper left corner, and a {square} square is in the lower right corner. The circle "
            "and the square are about the same size, and they do not overlap."
        )
        yield [{"role": "user", "content": parts}], answer

"""Write the pictures and prompts of the SmolVLM head: FOLDER/train.jsonl and FOLDER/held_out.jsonl.

Pictures are drawn here, or cut from scikit-image's samples that are CC0 or in the public domain.
The held-out file has other photographs, other drawings and other questions. The questions are
model-written. This needs matplotlib and scikit-image.
"""

import argparse
import io
import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

SIDE = 512
PHOTOS = "astronaut brick camera cell clock coffee grass gravel horse retina text"
HELD_OUT_PHOTOS = "chelsea coins hubble_deep_field immunohistochemistry rocket"
COLOURS = "red orange yellow green blue purple pink brown black gray teal navy"
LIGHT_COLOURS = "white white ivory lightblue lightgray lavender beige"
WORDS = (
    "Sales Revenue Profit Cost Water Energy Apples Bread Coffee Trains Cars Students Books Music "
    "Sports Health Travel Weather Garden Market School City River Winter Summer Online Retail "
    "France Japan Brazil Kenya Canada India Spain North South Open Closed Welcome Exit Station"
)
LONG_QUESTIONS = [
    "Describe this image in detail.",
    "Can you describe this image?",
    "Describe the picture.",
    "What do you see in this image? Explain in detail.",
    "Write a detailed caption for this image.",
    "Give a thorough description of what is shown.",
    "Explain this image to someone who cannot see it.",
    "Analyze this image and summarize its main elements.",
    "Describe the colors, shapes and layout of the image.",
    "Tell me about this picture.",
    "Write a short paragraph about this image.",
    "What is happening in this image? Describe it step by step.",
    "List the objects in the image, and describe each of them.",
    "Write a story that is inspired by this picture.",
    "What could this image be used for, and why?",
    "Provide a comprehensive description of the image.",
]
SHORT_QUESTIONS = [
    "What is in the image?",
    "Describe this image briefly.",
    "What is the main color?",
    "Read the text in the image.",
    "Summarize the image in one or two sentences.",
]
HELD_OUT_QUESTIONS = [
    "Please give a full account of this image.",
    "What does this picture show? Be as specific as you can.",
    "Describe everything that you notice here.",
    "Write alt text for this image, and then a longer description.",
]


def photograph(rng: random.Random, names: Sequence[str]) -> Image.Image:
    """A crop of a sample, which may be mirrored, tinted, or beside another."""
    import skimage.data as data
    from skimage.util import img_as_ubyte

    image = Image.fromarray(img_as_ubyte(getattr(data, rng.choice(names))())).convert("RGB")
    width, height = (int(x * rng.uniform(0.35, 1)) for x in image.size)
    left = rng.randint(0, image.width - width)
    top = rng.randint(0, image.height - height)
    image = image.crop((left, top, left + width, top + height)).resize((SIDE, SIDE))
    image = ImageOps.mirror(image) if rng.random() < 0.3 else image
    if rng.random() < 0.2:
        image = ImageOps.colorize(image.convert("L"), rng.choice(COLOURS.split()), "white")
    if rng.random() < 0.2:
        other = photograph(rng, names).resize((SIDE // 2, SIDE))
        image.paste(other, (rng.choice([0, SIDE // 2]), 0))
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.7, 1.3))


def shapes(rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), rng.choice(LIGHT_COLOURS.split()))
    draw = ImageDraw.Draw(image)
    for _ in range(rng.randint(1, 6)):
        circle = (rng.randint(80, 430), rng.randint(80, 430), rng.randint(30, 110))
        corners = rng.choice([3, 4, 4, 5, 6, 60, 60])
        draw.regular_polygon(circle, corners, fill=rng.choice(COLOURS.split()))
    return image


def landscape(rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), rng.choice(["skyblue", "midnightblue", "coral"]))
    draw = ImageDraw.Draw(image)
    horizon = rng.randint(260, 380)
    draw.circle((rng.randint(50, 460), rng.randint(50, 150)), 40, rng.choice(["yellow", "white"]))
    for x in rng.sample(range(SIDE), rng.randint(0, 3)):
        draw.polygon([(x - 170, horizon), (x, horizon - 190), (x + 170, horizon)], "gray")
    draw.rectangle((0, horizon, SIDE, SIDE), rng.choice(["green", "steelblue", "tan", "snow"]))
    for x in rng.sample(range(40, 470), rng.randint(1, 4)):
        y = rng.randint(horizon + 20, 480)
        if rng.random() < 0.5:
            draw.rectangle((x - 8, y - 70, x + 8, y), "saddlebrown")
            draw.circle((x, y - 95), 42, "darkgreen")
        else:
            draw.rectangle((x - 50, y - 75, x + 50, y), rng.choice(COLOURS.split()))
            draw.polygon([(x - 62, y - 75), (x, y - 130), (x + 62, y - 75)], "darkred")
            draw.rectangle((x - 12, y - 42, x + 12, y), "white")
    return image


def page(rng: random.Random) -> Image.Image:
    """A sign, or a price list."""
    image = Image.new("RGB", (SIDE, SIDE), rng.choice(LIGHT_COLOURS.split()))
    draw = ImageDraw.Draw(image)
    title, *items = rng.sample(WORDS.split(), rng.choice([1, 1, 4, 6, 8]))
    place = (SIDE // 2, 60 if items else SIDE // 2)
    font = ImageFont.load_default(50 if items else 100)
    draw.text(place, title, rng.choice(COLOURS.split()), font, anchor="mm")
    for row, item in enumerate(items):
        for x, text in ((60, item), (330, f"${rng.randint(1, 900)}")):
            draw.text((x, 130 + 50 * row), text, "black", ImageFont.load_default(32))
    return image


def chart(rng: random.Random) -> Image.Image:
    from matplotlib.figure import Figure

    figure = Figure((5.12, 5.12), layout="tight")
    axes = figure.subplots()
    title, unit, *labels = rng.sample(WORDS.split(), rng.randint(5, 8))
    values = [rng.randint(5, 100) for _ in labels]
    if (kind := rng.choice(["bar", "barh", "plot", "scatter", "pie"])) == "pie":
        axes.pie(values, labels=labels, autopct="%d%%")
    else:
        years = [str(2015 + i) for i in range(len(labels))]
        names = labels if kind.startswith("bar") else years
        getattr(axes, kind)(names, values, color=rng.choice(COLOURS.split()))
        axes.set_ylabel(unit)
    axes.set_title(title)
    figure.savefig(file := io.BytesIO(), dpi=100)
    return Image.open(file).convert("RGB")


def write(
    folder: Path, name: str, count: int, photos: str, ask: Callable[[random.Random], list[str]]
) -> None:
    """Every other picture is a photograph."""
    rng = random.Random(name)
    records = []
    for number in range(count):
        drawing = rng.choice([shapes, landscape, page, chart, chart])
        image = drawing(rng) if number % 2 else photograph(rng, photos.split())
        image.save(folder / (file := f"{name}-{number}.jpg"), quality=92)
        kind = "drawing" if number % 2 else "photograph"
        records += [{"prompt": x, "image": file, "kind": kind} for x in ask(rng)]
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    def questions(rng: random.Random) -> list[str]:
        return [*rng.sample(LONG_QUESTIONS, 4), rng.choice(SHORT_QUESTIONS)]

    write(folder, "train", 700, PHOTOS, questions)
    write(folder, "held_out", 40, HELD_OUT_PHOTOS, lambda rng: [rng.choice(HELD_OUT_QUESTIONS)])


if __name__ == "__main__":
    main()

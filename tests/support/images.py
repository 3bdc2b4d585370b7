"""Seeded pages of text, and a client that posts images."""

import functools
import io
import json
import random
import struct
import urllib.error
import urllib.request

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from . import downloads
from .clients import PATIENCE, Refused
from .server import NO_PROXY

WORDS = """harbour invoice total amount delivery window morning freight parcel weight customs number street river bridge
    timber copper engine payment balance account station platform ticket winter garden market pepper lantern notice"""
FACES = ["DejaVuSans.ttf", "DejaVuSerif.ttf", "DejaVuSans-Bold.ttf", "DejaVuSansMono.ttf"]


@functools.cache
def font(face, size):
    return ImageFont.truetype(downloads.fonts() / face, size)


def write(sheet, text, centre, size=24, angle=0, face=FACES[0], ink="black"):
    mask = Image.new("L", (round(font(face, size).getlength(text)) + size, size * 2))
    ImageDraw.Draw(mask).text((mask.width / 2, size), text, 255, font(face, size), anchor="mm")
    mask = mask.rotate(angle, Image.Resampling.BICUBIC, expand=True)
    sheet.paste(ink, (round(centre[0] - mask.width / 2), round(centre[1] - mask.height / 2)), mask)


def page(seed, kind="plain", size=(640, 480)):
    """A page and its lines from the top. `kind` is plain, small, rotated, skewed, upside_down, photo or blank."""
    rng, (width, height) = random.Random(seed), size
    sheet, lines, y = Image.new("RGB", size, rng.choice(["white", "#f4efe2", "#e8eef4"])), [], 50
    while y < height - 45 and kind != "blank":
        points = rng.randint(11, 14) if kind == "small" else rng.randint(18, 32)
        text = " ".join(rng.sample(WORDS.split(), rng.randint(1, 3))).capitalize() + f" {rng.randint(10, 9999)}"
        angle = rng.uniform(-14, 14) if kind == "rotated" else 180 if kind == "upside_down" and len(lines) % 2 else 0
        write(sheet, text, (width / 2 + rng.uniform(-25, 25), y), points, angle, rng.choice(FACES))
        lines.append(text)
        y += 115 if kind == "rotated" else points + 28
    if kind in ("skewed", "photo"):
        sheet = sheet.rotate(rng.choice([-5, -3, 3, 5]), Image.Resampling.BICUBIC, fillcolor=sheet.getpixel((0, 0)))
    if kind == "photo":
        backdrop = Image.open(downloads.photos() / "coffee.png").resize(size)
        sheet = Image.blend(sheet, backdrop, 0.25).filter(ImageFilter.GaussianBlur(0.6))
    return sheet, lines


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def predict(server, body, path="/predict", **headers):
    """The JSON reply to a bare body."""
    headers = {"Accept": "application/json", **{key.replace("_", "-"): value for key, value in headers.items()}}
    request = urllib.request.Request(f"http://127.0.0.1:{server.port}{path}", body, headers)
    try:
        with NO_PROXY.open(request, timeout=PATIENCE) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        raise Refused(error.code, json.load(error)["error"]) from None


def tiff(samples, photometric, order="<", tile=None, is_planar=False, **more):
    """An uncompressed TIFF of [height, width, channels], in layouts that Pillow does not write. `more` is t338=[2]."""
    height, width, channels = samples.shape
    samples = samples.astype(samples.dtype.newbyteorder(order))
    parts = [samples[..., [channel]] for channel in range(channels)] if is_planar else [samples]
    if tile:
        parts = [np.pad(part, [(0, tile), (0, tile), (0, 0)]) for part in parts]
        corners = [(y, x) for y in range(0, height, tile) for x in range(0, width, tile)]
        parts = [part[y : y + tile, x : x + tile] for part in parts for y, x in corners]
    lengths = [part.nbytes for part in parts]
    offsets = [8 + sum(lengths[:index]) for index in range(len(parts))]
    tags = {256: [width], 257: [height], 258: [8 * samples.itemsize] * channels, 259: [1], 262: [photometric]}
    tags |= {277: [channels], 284: [1 + is_planar]} | {int(name[1:]): values for name, values in more.items()}
    tags |= (
        {322: [tile], 323: [tile], 324: offsets, 325: lengths} if tile else {273: offsets, 278: [height], 279: lengths}
    )
    body, entries = b"".join(part.tobytes() for part in parts), b""
    for tag, values in sorted(tags.items()):
        value = struct.pack(f"{order}{len(values)}H", *values).ljust(4, b"\0")
        if len(value) > 4:
            value, body = struct.pack(f"{order}I", 8 + len(body)), body + value
        entries += struct.pack(f"{order}HHI", tag, 3, len(values)) + value
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)

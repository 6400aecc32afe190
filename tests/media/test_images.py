import base64
import functools
import http.server
import io
import struct
import threading
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from fastmm import RowError
from fastmm.media.images import image_size, load_image
from fastmm.prompts.builder import PromptBuilder
from fastmm.utils import patching
from support import oracle
from support.data import picture, user

ORIGINAL = picture(0, (40, 24))
PIXELS = np.asarray(ORIGINAL)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.fixture
def served(tmp_path):
    """The address of a web server for `tmp_path`, on this machine."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.every_family
def test_every_form_gives_the_same_pixels(tmp_path, served):
    data, path = encoded(ORIGINAL), tmp_path / "a.png"
    path.write_bytes(data)
    text = base64.b64encode(data).decode()
    forms = [ORIGINAL, path, str(path), path.as_uri(), f"{served}/a.png", f"data:image/png;base64,{text}", data]
    forms += [{"bytes": data, "path": "gone.png"}, {"bytes": None, "path": str(path)}]
    forms += [PIXELS, PIXELS / 255, PIXELS.astype(np.float32), PIXELS.tolist(), torch.tensor(PIXELS).permute(2, 0, 1)]
    for form in forms:
        assert np.array_equal(load_image(form), PIXELS), type(form)


def test_exif_rotation_is_undone():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    assert np.array_equal(load_image(encoded(ORIGINAL.transpose(Image.Transpose.ROTATE_90), exif=exif)), PIXELS)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_becomes_white(mode):
    data = encoded(Image.new(mode, (9, 9), 0), **({"transparency": 0} if mode == "P" else {}))
    assert (np.asarray(load_image(data)) == 255).all()


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("L", (9, 9), 100), (100, 100, 100)),
        (Image.new("1", (9, 9), 1), (255, 255, 255)),
        (Image.new("RGB", (9, 9), (51, 102, 204)).convert("P"), (51, 102, 204)),
        (Image.new("CMYK", (9, 9), (255, 0, 0, 0)), (0, 255, 255)),
        (Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)), (100, 100, 100)),
        (Image.new("F", (9, 9), 0.2), (51, 51, 51)),
    ],
    ids=["grey", "1-bit", "palette", "CMYK", "16-bit", "float"],
)
def test_other_modes_become_the_same_colour_in_rgb(image, colour):
    assert load_image(encoded(image, "TIFF")).getpixel((4, 4)) == colour


@pytest.mark.every_family
@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava", "smolvlm", "gemma3"])
@pytest.mark.parametrize("size", [(1, 300), (300, 1), (1, 1)])
def test_a_sliver_is_kept_whole_and_can_be_processed(checkpoint, family, size):
    sliver = Image.new("RGB", size, "red")
    assert (np.asarray(load_image(sliver)) == (255, 0, 0)).all(2).sum() == size[0] * size[1]
    assert (
        PromptBuilder(oracle.load_plain(checkpoint(family))[1])
        .encode([user(sliver, "?")])
        .media["pixel_values"]
        .numel()
    )


def test_an_unreadable_image_is_named(tmp_path, served):
    (tmp_path / "half.png").write_bytes(encoded(ORIGINAL)[:80])
    (tmp_path / "page.png").write_text("<html>")
    for source in (tmp_path / "gone.png", tmp_path / "half.png", tmp_path / "page.png", f"{served}/gone.png"):
        with pytest.raises(RowError, match=str(source)):
            load_image(source)
    for source in (3, np.zeros((2, 2, 2, 2)), {"colour": "red"}):
        with pytest.raises(RowError, match="cannot be read"):
            load_image(source)


def png(width, height, depth=8, colour=2, rows=b""):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_a_huge_image_is_refused_from_its_header():
    with pytest.raises(RowError, match=r"too large.*900000000 pixels.*limit of 178956970"):
        load_image(png(30_000, 30_000))


def test_a_sliver_that_padding_would_make_huge_is_refused():
    slivers = [png(1_000_000, 1), png(1, 70_000), Image.new("1", (70_000, 1)), np.zeros((70_000, 2), np.uint8)]
    for sliver in slivers:
        with pytest.raises(RowError, match="limit of 65535 to a side"):
            load_image(sliver)


@pytest.mark.every_family
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_scan_of_any_depth_has_the_greys_of_an_8_bit_one(bits):
    ramp = np.tile(np.linspace(0, 0.9, 40), (24, 1))
    scan = (ramp * (2**bits - 1)).round().astype(np.uint16)
    colour = np.stack([scan] * 3, 2)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in colour)
    forms = [encoded(Image.fromarray(scan)), encoded(Image.fromarray(scan), "TIFF"), png(40, 24, 16, rows=rows)]
    forms += [colour, scan.tolist(), scan.astype(np.float32), np.dstack([colour, np.full_like(scan, 65_535)])]
    for number, form in enumerate(forms):
        assert np.abs(np.asarray(load_image(form)) - 255 * ramp[..., None]).max() < 1.5, number


def test_floats_a_little_over_1_do_not_turn_black_and_nan_is_refused():
    assert load_image(np.full((9, 9), 1.02)).getpixel((4, 4)) == (255, 255, 255)
    with pytest.raises(RowError, match="NaN"):
        load_image(encoded(Image.new("F", (9, 9), float("nan")), "TIFF"))


@pytest.mark.every_family
@pytest.mark.parametrize("kind", ["HEIF", "AVIF", "JPEG", "PNG", "TIFF", "WEBP"])
def test_a_phones_photo_is_upright_at_its_own_size_and_at_a_small_one(kind):
    upright = picture(0, (96, 160))
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif.tobytes(), quality=90)
    assert np.abs(np.asarray(load_image(data), int) - upright).mean() < 6
    assert image_size(data) == (96, 160)
    small = load_image(data, lambda size: (size[0] // 8, size[1] // 8))
    assert np.abs(np.asarray(small, int) - upright.resize((12, 20))).mean() < 12
    with pytest.raises(RowError, match="cannot be read"):
        load_image(data[: len(data) // 2])


def test_a_files_pixels_are_not_left_in_the_users_image(tmp_path):
    picture(0, (160, 120)).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as unread:
        assert load_image(unread).size == (160, 120) and unread.tile


def test_heic_still_loads_while_pillow_is_unpatched():
    file = io.BytesIO()
    Image.new("RGB", (40, 24), "red").save(file, "HEIF")
    (heif,) = [change for change in patching.changes() if change.target == "PIL.Image's formats"]
    heif.revert()
    try:
        with pytest.raises(OSError, match="cannot identify"):
            Image.open(file)
        assert image_size(file.getvalue()) == (40, 24)
        assert load_image(file.getvalue()).getpixel((20, 12)) == pytest.approx((255, 0, 0), abs=4)
    finally:
        heif.apply()
    assert Image.open(file).format == "HEIF"

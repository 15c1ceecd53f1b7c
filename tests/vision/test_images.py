import numpy as np
import pytest
from PIL import Image
from skimage import data

import cmodel_jax as cm
from cmodel_jax.vision.images import list_images, read_image

GRAY = data.camera()[100:220:2, 150:350:2]
IMAGE = Image.fromarray(GRAY)
EXPECTED = (GRAY - GRAY.min()) / np.ptp(GRAY)
WIDE = GRAY.astype(np.uint16) * 257


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *[(f"gray.{ending}", IMAGE) for ending in ("png", "tif", "pgm", "bmp", "webp")],
        *[(f"{mode}.png", IMAGE.convert(mode)) for mode in ("RGB", "RGBA", "LA", "P")],
        *[(f"wide.{ending}", Image.fromarray(WIDE)) for ending in ("png", "tiff", "pgm")],
        ("twelve-bit.png", Image.fromarray(GRAY.astype(np.uint16) * 16)),
        ("big-endian.tif", Image.fromarray(WIDE.astype(">u2"))),
        ("float.tif", Image.fromarray(GRAY.astype(np.float32) / 255)),
        ("cmyk.tif", IMAGE.convert("CMYK")),
        ("Été à Zürich.PNG", IMAGE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_lossless_files_read_alike(tmp_path, name, image):
    image.save(tmp_path / name, lossless=True)
    (source,) = list_images(tmp_path)
    np.testing.assert_allclose(read_image(source).pixels, EXPECTED, atol=1e-5)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK", "MPO"])
def test_jpegs_read_alike(tmp_path, mode):
    path = tmp_path / "photo.JPG"
    if mode == "MPO":
        IMAGE.save(path, "MPO", quality=100, save_all=True, append_images=[IMAGE.rotate(90)])
    else:
        IMAGE.convert(mode).save(path, quality=100)
    np.testing.assert_allclose(read_image(path).pixels, EXPECTED, atol=0.02)


@pytest.mark.parametrize("ending", ["jpg", "png", "tif", "webp"])
def test_exif_orientation_is_applied(tmp_path, ending):
    exif = Image.Exif()
    exif[0x0112] = 6
    options = {"quality": 100} if ending == "jpg" else {"lossless": True}
    IMAGE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"a.{ending}", exif=exif, **options)
    image = read_image(tmp_path / f"a.{ending}")
    assert image.original_shape == GRAY.shape
    np.testing.assert_allclose(image.pixels, EXPECTED, atol=0.02)


def test_arrays_read_alike():
    rgba = np.asarray(IMAGE.convert("RGBA"))
    forms = [
        GRAY,
        GRAY / 255,
        GRAY * 1.0,
        WIDE,
        GRAY[..., None],
        rgba[..., :3],
        rgba,
        rgba / 255,
        IMAGE,
    ]
    for source in list_images([*forms, np.stack([GRAY, GRAY])]):
        np.testing.assert_allclose(read_image(source).pixels, EXPECTED, atol=1e-5)


def test_colour_files_and_arrays_agree(tmp_path):
    Image.fromarray(data.coffee()).save(tmp_path / "a.png")
    from_file, from_array = (read_image(s, 100).pixels for s in (tmp_path / "a.png", data.coffee()))
    np.testing.assert_allclose(from_file, from_array, atol=1e-5)


def test_what_transparency_hides_is_not_seen():
    rgba = np.array(IMAGE.convert("RGBA"))
    rgba[:20, :, 3] = 0
    assert (read_image(rgba).pixels[:20] == 1).all()


def test_large_images_shrink_and_map_back():
    large = np.zeros((3000, 4000), np.uint8)
    large[1000:1020, 3000:3020] = 255
    image = read_image(large, 200)
    assert image.pixels.shape == (150, 200)
    brightest = np.unravel_index(image.pixels.argmax(), (150, 200))
    np.testing.assert_allclose(image.to_original(np.array(brightest)), [1009.5, 3009.5])


def test_folders_pass_over_only_what_is_not_a_photograph(tmp_path):
    for name in ("b.png", "sub/a.png", ".hidden.png", "._b.png", ".cache/c.png", "no-ending"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        IMAGE.save(tmp_path / name, "PNG")
    for name in ("notes.txt", "Thumbs.db", "phone.HEIC"):
        (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "sub/cycle").symlink_to(tmp_path)
    (tmp_path / "z-link").symlink_to(tmp_path / ".cache")
    names = [path.name for path in list_images(tmp_path)]
    assert names == ["b.png", "no-ending", "phone.HEIC", "a.png", "c.png"]
    with pytest.raises(cm.InputError, match=r"phone\.HEIC: .*cannot be decoded"):
        read_image(tmp_path / "phone.HEIC")


def test_bad_input_names_the_cause(tmp_path):
    with pytest.raises(cm.InputError, match="no images in this folder"):
        list_images(tmp_path)
    with pytest.raises(cm.InputError, match=r"gone\.png: No such file"):
        read_image(tmp_path / "gone.png")
    IMAGE.save(tmp_path / "a.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:900])
    with pytest.raises(cm.InputError, match=r"cut\.jpg: .*truncated"):
        read_image(tmp_path / "cut.jpg")
    with pytest.raises(cm.InputError, match="NaN"):
        read_image(GRAY * np.nan)
    (tmp_path / "huge.pgm").write_bytes(b"P5 20000 20000 255 ")
    with pytest.raises(cm.InputError, match=r"huge\.pgm: more than the limit"):
        read_image(tmp_path / "huge.pgm")

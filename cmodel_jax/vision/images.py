"""Find images, and read each into one upright gray array."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageOps

from cmodel_jax.errors import InputError, require

MAX_PIXELS = 150_000_000

# Pillow cannot decode all of these, such as HEIC and camera raw. Such files are
# reported, never passed over.
_SUFFIXES = {
    *".jpg .jpeg .jpe .jfif .mpo .png .tif .tiff .pgm .ppm .pbm .pnm .bmp .webp .gif".split(),  # noqa: SIM905
    *".avif .jp2 .j2k .tga .pcx .psd .heic .heif .hif .jxl .exr .hdr .dcm".split(),  # noqa: SIM905
    *".dng .cr2 .cr3 .crw .nef .nrw .arw .orf .rw2 .raf .pef .srw .raw".split(),  # noqa: SIM905
}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

Source = Path | np.ndarray | Image.Image


class WorkingImage(NamedTuple):
    """An image as the methods see it."""

    pixels: Float[np.ndarray, "H W"]  # stretched to span [0, 1]
    original_shape: tuple[int, int]

    def to_original(self, points: np.ndarray, shape: Any = None) -> np.ndarray:
        """Map (row, column) pairs, here or in a copy of this `shape`, to the upright original."""
        shape = self.pixels.shape if shape is None else shape
        return (points + 0.5) * np.divide(self.original_shape, shape) - 0.5


def list_images(images: Any) -> list[Source]:
    """Expand a folder, a file, an array, or a list of those.

    Folders are searched recursively, in order of name, without hidden files and other documents.
    """
    if isinstance(images, str | os.PathLike):
        return [*_in_folder(Path(images))] if Path(images).is_dir() else [Path(images)]
    if isinstance(images, Image.Image):
        return [images]
    if hasattr(images, "shape") and np.asarray(images).dtype.kind in "biuf":
        array = np.asarray(images)
        is_stack = array.ndim == 4 or (array.ndim == 3 and array.shape[2] > 4)
        return list(array) if is_stack else [array]
    if not isinstance(images, Iterable) or isinstance(images, bytes):
        raise InputError(f"a {type(images).__name__} is not a folder, a file or an image array")
    return [source for item in images for source in list_images(item)]


def one_image(image: Any) -> Source:
    sources = list_images(image)
    require(len(sources) == 1, f"this takes one image, not {len(sources)}")
    return sources[0]


def evenly[T](sources: Sequence[T], most: int) -> list[T]:
    """Up to so many, from the first to the last."""
    chosen = np.linspace(0, len(sources) - 1, min(most, len(sources)), dtype=int)
    return [sources[i] for i in chosen]


def read_image(source: Source, max_side: int | None = None) -> WorkingImage:
    """Read an image, and shrink it if its longer side exceeds `max_side`.

    Transparent pixels become white. Stretching the range makes the bit depth irrelevant.
    """
    name = str(source) if isinstance(source, Path) else "an image"
    gray = _decode(source, name)
    if not np.isfinite(gray).all():
        raise InputError(f"{name}: has NaN or infinite pixels")
    height, width = gray.shape
    if max_side and max(height, width) > max_side:
        gray = rescale(gray, max_side / max(height, width))
    low, span = gray.min(), np.ptp(gray)
    is_blank = span <= 1e-6 * abs(low)
    return WorkingImage(np.zeros_like(gray) if is_blank else (gray - low) / span, (height, width))


def rescale(gray: np.ndarray, factor: float) -> np.ndarray:
    height, width = (max(1, round(side * factor)) for side in gray.shape)
    return np.asarray(Image.fromarray(gray).resize((width, height), Image.Resampling.LANCZOS))


def _in_folder(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}")

    files, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(Path(parent).resolve())  # links may form a cycle
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith(".") and Path(parent, name).resolve() not in visited
        ]
        files += [Path(parent, name) for name in names if not _is_passed_over(name)]
    images = sorted(path for path in files if path.suffix.lower() in _SUFFIXES or _is_photo(path))
    if not images:
        raise InputError(f"{folder}: no images in this folder")
    return images


def _is_passed_over(name: str) -> bool:
    """Hidden files, and the contact sheet that `cmodel learn` leaves beside a model."""
    return name.startswith(".") or name.endswith(".npz.png")


def _is_photo(path: Path) -> bool:
    """Whether a file with some other ending, or none, holds a common kind of image."""
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=("JPEG", "PNG", "TIFF", "WEBP")):
            return True
    except Image.DecompressionBombError:
        return True
    except OSError:
        return False


def _decode(source: Source, name: str) -> np.ndarray:
    try:
        if not isinstance(source, Path):
            return _to_gray(source, name)
        # Given a name, Pillow maps the file into memory, and scrambles a turned gray TIFF.
        with source.open("rb") as file, Image.open(file) as image:
            return _to_gray(image, name)
    except InputError:
        raise
    except Image.DecompressionBombError:
        cause = f"more than the limit of {MAX_PIXELS:,} pixels"
    except Image.UnidentifiedImageError:
        cause = "damaged, or in a format that cannot be decoded; save it as JPEG or PNG"
    except Exception as error:  # decoders raise many kinds on damaged data
        cause = getattr(error, "strerror", None) or f"cannot be decoded ({error})"
    raise InputError(f"{name}: {cause}")


def _to_gray(image: np.ndarray | Image.Image, name: str) -> np.ndarray:
    size = image.size if isinstance(image, Image.Image) else image.shape[:2]
    if np.prod(size) > MAX_PIXELS:
        raise InputError(f"{name}: more than the limit of {MAX_PIXELS:,} pixels")
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        if image.mode[0] in "IF":  # 16 bits or more, which a conversion would clip
            image = np.asarray(image)
        elif image.has_transparency_data:
            image = np.asarray(image.convert("RGBA"))
        else:
            return np.asarray((image.convert("RGB") if image.mode == "LAB" else image).convert("F"))
    if image.ndim not in (2, 3) or not image.size or np.atleast_3d(image).shape[2] > 4:
        raise InputError(f"{name}: shape {image.shape} is not (H, W) or (H, W, 1 to 4 channels)")
    channels = np.atleast_3d(image).astype(np.float32)
    gray = channels[..., :3] @ _LUMA if channels.shape[2] > 2 else channels[..., 0]
    if channels.shape[2] in (2, 4):
        alpha = channels[..., -1]
        white = next(full for full in (1, 255, 65535, np.inf) if not alpha.max() > full)
        gray = gray * (alpha / white) + (white - alpha)
    return gray

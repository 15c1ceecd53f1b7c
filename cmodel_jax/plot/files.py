"""Write pictures."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from cmodel_jax.errors import require
from cmodel_jax.storage import write_atomically


def picture_format(path: str | Path) -> str:
    """The format that a picture's name asks for."""
    ending = Path(path).suffix[1:].lower()
    known = ending in ("png", "jpg", "jpeg", "svg", "pdf")
    require(known, f"{path}: a picture's name must end in .png, .jpg, .svg or .pdf")
    return ending


def save(figure: Figure, path: str | Path) -> None:
    """Write a figure. An earlier file is replaced only by a complete one."""
    ending = picture_format(path)
    write_atomically(path, lambda file: figure.savefig(file, format=ending))


def save_mask(labels: np.ndarray, path: str | Path) -> None:
    """Write what `Recognizer.mask` gives as a PNG: white on any object, and black elsewhere."""
    picture = Image.fromarray(np.uint8(255) * (labels > 0))
    write_atomically(path, lambda file: picture.save(file, "png"))

"""Model files: named arrays and a versioned JSON description in one .npz, without pickle."""

import dataclasses
import importlib
import json
import os
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from cmodel_jax.errors import InputError

FORMAT = "cmodel_jax"
VERSION = 1

# The package's own classes go by these names in files, wherever their code moves.
_MODULES = {
    "Constellation": "model.constellation",
    "GaussianShape": "model.shape",
    "StarShape": "model.star",
    "IndependentPresence": "model.presence",
    "JointPresence": "model.presence",
    "PoissonClutter": "model.clutter",
    "OverdispersedClutter": "model.overdispersed",
    "Mixture": "model.mixture",
    "Motifs": "model.motifs",
    "GaussianAttributes": "model.attributes",
    "PosedShape": "model.posed",
    "PosedStar": "model.posed",
    "ScaleFreeClutter": "model.posed",
    "OffsetNormalShape": "model.offset_normal",
    "Appearance": "model.appearance",
    "PosteriorDraws": "bayes.draws",
    "DenseConstellation": "model.dense",
    "PatchAppearance": "model.dense",
    "SparseRecognizer": "recognizers.sparse",
    "DenseRecognizer": "recognizers.dense",
    "SoftRecognizer": "recognizers.soft",
    "RegionRecognizer": "recognizers.regions",
    "ExhaustiveRecognizer": "recognizers.exhaustive",
    "MixedRecognizer": "recognizers.mixed",
    "Outline": "recognizers.outline",
    "Report": "recognizers.report",
    "RegionDetector": "vision.region_detector",
    "PatchBasis": "vision.patches",
    "Gradients": "vision.gradients",
    "Dinov2": "vision.dinov2",
    "OwnFeatures": "vision.features",
    "TemplateDetector": "vision.detector",
}


def save(model: Any, path: str | Path) -> None:
    """Write a model on points, or a recognizer."""
    arrays: dict[str, Any] = {}
    header = {"format": FORMAT, "version": VERSION, "model": _describe(model, "model", arrays)}
    arrays["header"] = np.array(json.dumps(header))
    write_atomically(path, lambda file: np.savez_compressed(file, allow_pickle=False, **arrays))


def load(path: str | Path, components: tuple[Callable[..., Any], ...] = ()) -> Any:
    """Read what a `save` method wrote. List your own classes and functions in `components`."""
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
        header = json.loads(arrays["header"].item())
        if header["format"] != FORMAT:
            raise ValueError(header["format"])
        if header["version"] > VERSION:
            raise InputError(
                f"saved in the newer format {header['version']}, and this version reads up to"
                f" {VERSION}: upgrade cmodel_jax"
            )
        return _build(header["model"], arrays, {_name(own): own for own in components})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except Exception as error:  # zip, zlib, NumPy and JSON each have their own kinds
        raise InputError(f"{path}: damaged, or not a model file") from error


def write_atomically(path: str | Path, write: Callable[[IO[bytes]], object]) -> None:
    """Replace a file only once the whole of its new content is on disk."""
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _describe(value: Any, name: str, arrays: dict[str, Any]) -> Any:
    if isinstance(value, jax.Array | np.ndarray):
        arrays[name] = np.asarray(value)
        return {"array": name}
    if callable(value) and name.endswith(".function"):  # code is named, never stored
        return {"function": _name(value)}
    if dataclasses.is_dataclass(value):
        fields = {
            field.name: _describe(getattr(value, field.name), f"{name}.{field.name}", arrays)
            for field in dataclasses.fields(value)
        }
        return {"class": type(value).__name__, "fields": fields}
    if isinstance(value, tuple | list):
        return [_describe(item, f"{name}.{i}", arrays) for i, item in enumerate(value)]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"{name} cannot be saved: it is a {type(value).__name__}")


def _build(description: Any, arrays: dict[str, np.ndarray], own: dict[str, Any]) -> Any:
    if isinstance(description, list):
        return tuple(_build(item, arrays, own) for item in description)
    if not isinstance(description, dict):
        return description
    if "array" in description:
        return jax.device_put(arrays[description["array"]])
    if "function" in description:
        return _find("function", description["function"], own)
    kind = _find("class", description["class"], own)
    # A constructor's arguments need not be the fields, so set those, then run the class's checks.
    built: Any = object.__new__(kind)
    for field in dataclasses.fields(kind):
        object.__setattr__(
            built, field.name, _build(description["fields"][field.name], arrays, own)
        )
    for base in kind.__mro__:
        if check := vars(base).get("__check_init__"):
            check(built)
    return built


def _name(own: Any) -> str:
    return getattr(own, "__name__", type(own).__name__)


def _find(kind: str, name: str, own: dict[str, Any]) -> Any:
    if name in own:
        return own[name]
    if kind != "class" or name not in _MODULES:
        raise InputError(f"it uses the {kind} {name}: pass that to load as components=({name},)")
    return getattr(importlib.import_module(f"cmodel_jax.{_MODULES[name]}"), name)

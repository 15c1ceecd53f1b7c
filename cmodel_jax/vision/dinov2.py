"""The patch features of DINOv2 (Oquab and others, 2023), a pretrained vision transformer."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from cmodel_jax.errors import InputError
from cmodel_jax.inference.xla import einsum, wide_jit
from cmodel_jax.vision.features import Features, bucket

HUB_NAME = "facebook/dinov2-small"

_FILES = "config.json", "model.safetensors"
_PATCH = 14
# The statistics of ImageNet's red, green and blue, which the network expects removed.
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_CUBIC = -0.75


@dataclass(frozen=True)
class Dinov2(Features):
    """Weights from the model hub, or from a `folder` with config.json and model.safetensors."""

    folder: str | None = None

    cell: ClassVar[int] = _PATCH  # type: ignore[misc]

    def __post_init__(self) -> None:
        if self.folder is not None:
            object.__setattr__(self, "folder", str(Path(self.folder).resolve()))

    def __call__(self, image: np.ndarray) -> np.ndarray:
        network = _load(self.folder)
        rows, columns = (side // _PATCH for side in image.shape)
        count = rows * columns
        patches = image.reshape(rows, _PATCH, columns, _PATCH).swapaxes(1, 2).reshape(count, -1)
        # The class token comes first. Attention ignores the padding, which limits compilations.
        padding = (0, bucket(count + 1, 16) - count - 1), (0, 0)
        inputs = np.pad(patches, padding), np.pad(_positions(self.folder, rows, columns), padding)
        tokens = _forward.on_one_thread(network.weights, *inputs, count + 1, network.heads)  # type: ignore[attr-defined]
        return np.asarray(tokens)[1 : count + 1].reshape(rows, columns, -1)


class _Network(NamedTuple):
    weights: dict[str, Any]
    positions: Float[np.ndarray, "side side C"]
    heads: int


def cubic_resizing(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Keys's cubic with no antialiasing, as the network was trained with."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    x = np.abs(taps - centres[:, None])
    near, far = ((_CUBIC + 2) * x - _CUBIC - 3) * x**2 + 1, (((x - 5) * x + 8) * x - 4) * _CUBIC
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), np.where(x <= 1, near, far))
    return matrix


@functools.lru_cache(32)
def _positions(folder: str | None, rows: int, columns: int) -> Float[np.ndarray, "patches C"]:
    table = _load(folder).positions
    down, across = (cubic_resizing(len(table), side) for side in (rows, columns))
    return (across @ np.tensordot(down, table, 1)).reshape(rows * columns, -1)


@functools.lru_cache(2)
def _load(folder: str | None) -> _Network:
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file
    except ImportError:
        raise InputError("DINOv2 needs an extra: pip install 'cmodel_jax[dinov2]'") from None
    try:
        config, file = (Path(folder, f) if folder else hf_hub_download(HUB_NAME, f) for f in _FILES)
        return _arrange(load_file(file), json.loads(Path(config).read_bytes()))
    except Exception as error:  # the hub, safetensors and JSON each have their own kinds
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(f"{folder or HUB_NAME}: cannot read DINOv2's weights ({cause})") from error


def _arrange(arrays: dict[str, np.ndarray], config: dict[str, Any]) -> _Network:
    arrays = {name: array.astype(np.float32, copy=False) for name, array in arrays.items()}
    first, count = "encoder.layer.0.", config["num_hidden_layers"]
    names = [name.removeprefix(first) for name in arrays if name.startswith(first)]
    layers = {
        n: np.stack([arrays[f"encoder.layer.{i}.{n}"].T for i in range(count)]) for n in names
    }
    # A gray pixel feeds all three colours, so their normalisation folds into the projection.
    projection, bias = (
        arrays[f"embeddings.patch_embeddings.projection.{name}"] for name in ("weight", "bias")
    )
    projection = projection.reshape(len(bias), 3, _PATCH**2) / _STD[:, None]
    positions = arrays["embeddings.position_embeddings"][0]
    weights = {
        "patch.weight": projection.sum(1).T,
        "patch.bias": bias - projection.sum(2) @ _MEAN,
        "class": arrays["embeddings.cls_token"][0] + positions[:1],
        "layers": layers,
        **{name: arrays[name] for name in ("layernorm.weight", "layernorm.bias")},
    }
    side = round((len(positions) - 1) ** 0.5)
    table = positions[1:].reshape(side, side, -1)
    return _Network(jax.device_put(weights), table, config["num_attention_heads"])


@functools.partial(wide_jit, static_argnums=4)
def _forward(
    weights: dict[str, Any], patches: Array, positions: Array, count: int, heads: int
) -> Float[Array, "tokens C"]:
    def linear(own: dict[str, Array], name: str, x: Array) -> Array:
        return einsum("ti,io->to", x, own[f"{name}.weight"]) + own[f"{name}.bias"]

    def norm(own: dict[str, Array], name: str, x: Array) -> Array:
        x -= x.mean(1, keepdims=True)
        x *= jax.lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-6)
        return x * own[f"{name}.weight"] + own[f"{name}.bias"]

    def layer(x: Array, own: dict[str, Array]) -> tuple[Array, None]:
        normed = norm(own, "norm1", x)
        query, key, value = (
            linear(own, f"attention.attention.{name}", normed).reshape(len(x), heads, -1)
            for name in ("query", "key", "value")
        )
        logits = einsum("thc,shc->hts", query * query.shape[2] ** -0.5, key) + padding
        attended = einsum("hts,shc->thc", jax.nn.softmax(logits), value).reshape(x.shape)
        x += own["layer_scale1.lambda1"] * linear(own, "attention.output.dense", attended)
        hidden = jax.nn.gelu(linear(own, "mlp.fc1", norm(own, "norm2", x)), approximate=False)
        return x + own["layer_scale2.lambda1"] * linear(own, "mlp.fc2", hidden), None

    tokens = jnp.concatenate([weights["class"], linear(weights, "patch", patches) + positions])
    padding = jnp.where(jnp.arange(len(tokens)) < count, 0, -1e9)
    tokens, _ = jax.lax.scan(layer, tokens.astype(jnp.float32), weights["layers"])
    return norm(weights, "layernorm", tokens)

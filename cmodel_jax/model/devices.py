"""Give each device of a mesh its own share of the scenes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cmodel_jax.errors import require
from cmodel_jax.inference.xla import is_traced, wide_jit
from cmodel_jax.model.data import Data
from cmodel_jax.scenes import Scenes


def to_mesh(packed: Callable[[Scenes], Data], shares: list[Scenes], mesh: Mesh) -> Data:
    """Each process packs only the shares of its own devices."""
    own = [(s, d) for s, d in zip(shares, mesh.devices, strict=True) if d in mesh.local_devices]
    require(own, "this process has none of the devices that the scenes are sharded over")

    def assemble(*leaves: np.ndarray) -> jax.Array:
        local = [
            jax.device_put(np.asarray(a)[None], d) for a, (_, d) in zip(leaves, own, strict=True)
        ]
        sharding = NamedSharding(mesh, PartitionSpec("scenes"))
        return jax.make_array_from_single_device_arrays(
            (mesh.size, *leaves[0].shape), sharding, local
        )

    return jax.tree.map(assemble, *(packed(share) for share, _ in own))


@functools.cache
def on_mesh(function: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """Run `function` on each device's share, and give every device all the results."""

    def on_device(model: Any, method: Any, data: Data) -> Any:
        result = function(model, method, jax.tree.map(lambda leaf: leaf[0], data))
        return jax.lax.all_gather(result, "scenes")

    whole, split = PartitionSpec(), PartitionSpec("scenes")
    return wide_jit(
        jax.shard_map(
            on_device, mesh=mesh, in_specs=(whole, whole, split), out_specs=whole, check_vma=False
        )
    )


def unstack(stacked: Any) -> list[Any]:
    leaves = jax.tree.leaves(stacked)
    stacked = stacked if any(map(is_traced, leaves)) else jax.device_get(stacked)
    return [jax.tree.map(lambda leaf, i=i: leaf[i], stacked) for i in range(len(leaves[0]))]

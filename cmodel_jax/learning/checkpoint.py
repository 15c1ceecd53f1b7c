"""Keep a fit's progress in a file, so that the same call can resume it."""

import hashlib
import io
import os
import threading
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all

from cmodel_jax.errors import InputError
from cmodel_jax.model.planning import each_batch
from cmodel_jax.storage import write_atomically

_WRITING_SHARE = 0.05  # of the time, at most


class Checkpoint:
    """Pytrees of arrays by name. Without a path, nothing is kept.

    Where scenes are sharded over processes, the first one reads and writes the file for all.
    """

    def __init__(self, path: str | os.PathLike | None, scenes: Any, settings: Any) -> None:
        """`scenes` may be a stream, which is read once to know it again."""
        self.path, self.arrays = None if path is None else Path(path), dict[str, Any]()
        self.lock, self.due = threading.Lock(), 0.0
        self.is_shared = False
        if self.path is None:
            return
        digest = hashlib.sha256()

        def add(*values: Any) -> None:
            for leaf in jax.tree.leaves(values, lambda node: not isinstance(node, tuple | list)):
                is_array = hasattr(leaf, "shape")
                digest.update(np.asarray(leaf).tobytes() if is_array else repr(leaf).encode())

        add(settings)
        each: Any
        for each in each_batch(scenes):
            self.is_shared |= each.mesh is not None and each.mesh.is_multi_process
            add(each.points, each.types, each.attributes, each.type_names)
            add(each.sizes, each.extent, each.origin)
        self.arrays = self._read(self.path) or {"fit": np.array(digest.hexdigest())}
        if str(self.arrays["fit"]) != digest.hexdigest():
            raise InputError(
                f"{path}: this checkpoint is of other scenes or settings; delete it or name another"
            )
        self.write()  # fail now, if it cannot be written

    def get(self, name: str, default: Any) -> Any:
        """What was put under this name, which has the structure of `default`."""
        leaves, structure = jax.tree.flatten(default)
        return jax.tree.unflatten(
            structure, [self.arrays.get(f"{name}/{i}", leaf) for i, leaf in enumerate(leaves)]
        )

    def put(self, name: str, tree: Any) -> None:
        if self.path is not None:
            with self.lock:
                self.arrays |= {f"{name}/{i}": leaf for i, leaf in enumerate(jax.tree.leaves(tree))}
            if time.monotonic() >= self.due:
                self.write()

    def write(self) -> None:
        if self.path is None or (self.is_shared and jax.process_index()):
            return
        with self.lock:
            start = time.monotonic()
            write_atomically(
                self.path, lambda file: np.savez(file, allow_pickle=False, **self.arrays)
            )
            self.due = start + (time.monotonic() - start) / _WRITING_SHARE

    def _read(self, path: Path) -> dict[str, np.ndarray] | None:
        content = np.fromfile(path, np.uint8) if path.exists() else np.zeros(0, np.uint8)
        if self.is_shared:
            size = int(broadcast_one_to_all(np.int32(len(content))))
            content = (
                np.asarray(broadcast_one_to_all(np.resize(content, size)), np.uint8)
                if size
                else content[:0]
            )
        if not len(content):
            return None
        try:
            with np.load(io.BytesIO(content.tobytes())) as archive:
                return {**archive, "fit": archive["fit"]}
        except Exception as error:  # zip and NumPy each have their own kinds
            raise InputError(f"{path}: damaged, or not a checkpoint") from error


UNSAVED = Checkpoint(None, None, None)

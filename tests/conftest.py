import contextlib
import logging

import jax
import pytest

from cmodel_jax.inference.xla import make_room


@pytest.fixture
def compilations():
    """A context that lists the functions compiled within it."""

    @contextlib.contextmanager
    def record():
        names = []
        handler = logging.Handler()
        handler.emit = lambda entry: names.append(entry.getMessage())
        handler.addFilter(lambda entry: entry.getMessage().startswith("Compiling"))
        logging.getLogger("jax").addHandler(handler)
        jax.config.update("jax_log_compiles", True)  # the context manager would miss other threads
        try:
            yield names
        finally:
            jax.config.update("jax_log_compiles", False)
            logging.getLogger("jax").removeHandler(handler)

    return record


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most tests compile for longer than they run."""
    is_optimised = request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", not is_optimised)


@pytest.fixture(autouse=True)
def room_for_compiled_code():
    make_room()

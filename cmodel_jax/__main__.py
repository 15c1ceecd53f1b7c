"""`python -m cmodel_jax` is the `cmodel` command."""

from cmodel_jax.cli import main

main()

"""The dense method: stars of many parts over descriptors, at every place and size."""

from cmodel_jax.methods.dense.recipe import learn as learn

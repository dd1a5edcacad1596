"""`rowwise`: the caller's promise for code that cannot be read."""

import contextlib
from collections.abc import Generator

import jax

from jaccum._partition.graph import SCOPE


@contextlib.contextmanager
def rowwise() -> Generator[None]:
    """Marks code that is to run in microbatches without being read.

    You promise that the code treats each row by itself, as an attention kernel or a
    mixture of experts without a capacity does, or accept that it does not. What leaves
    it without an axis of rows, such as a router's loss, is averaged by rows; a `Loss`
    keeps its weights. Put it around the call of a function with a custom rule, not
    inside that function.

    It is a context manager and a decorator. Anywhere else it only names a scope.

    Examples:
        >>> def loss(w, rows):
        ...     with jaccum.rowwise():  # Stands for a kernel.
        ...         order = jnp.argsort(rows)
        ...         squares = (w * rows[order] ** 2)[jnp.argsort(order)]
        ...     return squares.sum() / rows.sum()
        >>> grad_fn = jaccum.value_and_grad(loss, microbatch_size=2)
        >>> print(f"{grad_fn(jnp.ones(()), jnp.array([3.0, 1.0, 4.0]))[1]:.2f}")
        3.25
    """
    with jax.named_scope(SCOPE):
        yield

"""Counting compilations."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """Yields a list that gains one duration for each program compiled meanwhile."""
    seen = []

    def listener(event, seconds, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)

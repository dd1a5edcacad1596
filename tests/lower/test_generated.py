import jax
import pytest

import jaccum
from tests.lower import generated
from tests.lower.models import assert_exact, whole
from tests.support import assert_close


@pytest.mark.grid(seed=range(2))
@pytest.mark.parametrize("seed", range(24))
def test_value_and_grad(seed):
    loss, args, size, _ = generated.draw(seed)
    assert_exact(loss, *args, size=size, tol=2e-4, has_aux=True, optimize=seed % 6 > 0)


@pytest.mark.grid(seed=[24])
@pytest.mark.parametrize("seed", range(24, 30))
def test_microbatch_and_its_derivative(seed):
    loss, args, size, _ = generated.draw(seed)
    split = jaccum.microbatch(loss, microbatch_size=size)
    got = jax.jit(jax.value_and_grad(split, has_aux=True))(*args)
    assert_close(got, whole(loss, has_aux=True)(*args), 2e-4)

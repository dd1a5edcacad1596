"""Each way to write a head gives the whole batch's result, with no whole logits."""

import jax
import pytest

import jaccum
from tests.support import assert_close
from tests.tiles import heads
from tests.tiles.heads import most_positions

PARAMS, BATCH = heads.make_params(), heads.make_batch()
TILE = 8  # It divides neither a row's 7 positions nor a microbatch's 28.


def tiled(loss, **options):
    return jaccum.value_and_grad(
        loss, **{"microbatch_size": 4, "tile_size": TILE} | options
    )


def whole(loss, **options):
    return jax.jit(jax.value_and_grad(loss, **options))(PARAMS, BATCH)


def by_name(losses):
    return pytest.mark.parametrize("loss", losses, ids=lambda x: x.__name__)


@by_name([*heads.ONCE, *heads.TWICE])
def test_no_array_has_more_positions_than_a_tile(loss):
    assert most_positions(tiled(loss), PARAMS, BATCH) == TILE


@pytest.mark.grid(
    loss=[heads.flattened, heads.indexed, heads.custom_rule, heads.policy]
)
@by_name([*heads.ONCE, *heads.TWICE])
def test_tiles_give_the_whole_batch(loss):
    assert_close(tiled(loss)(PARAMS, BATCH), whole(loss))


@by_name(heads.MEETING)
def test_where_positions_meet_nothing_is_tiled(loss):
    assert most_positions(tiled(loss), PARAMS, BATCH) >= 4 * heads.LENGTH


def test_several_heads_in_one_product():
    loss = heads.several_heads_in_one_product
    assert most_positions(tiled(loss), PARAMS, BATCH) == 2 * TILE
    assert_close(tiled(loss)(PARAMS, BATCH), whole(loss))

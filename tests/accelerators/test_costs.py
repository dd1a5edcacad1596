"""Holds what an accelerator's compiler makes of jaccum, against optax."""

import dataclasses

import pytest

from benchmarks import hlo
from benchmarks.accelerators import many_calls, meshes, one_call
from benchmarks.accelerators.decoder import SMALL

SHALLOW = dataclasses.replace(SMALL, width=256, hidden=256, depth=2, length=8)


def both(section, target, row, decoder=SMALL):
    return [section.cost(target, decoder, row, name) for name in ("jaccum", "optax")]


def test_the_loop_adds_in_place(target):
    ours, peer = both(one_call, target, "Scanned and checkpointed")
    # Shares of optax's. With a second gradient tree, an H100's are both above 1.
    work, temporaries = {"h100": (0.95, 0.3), "v5p": (1.0, 0.65)}[target.name]
    assert ours.work < work * peer.work
    assert ours.temporaries < temporaries * peer.temporaries


def test_idle_calls_skip_the_optimizer(target):
    ours, peer = both(many_calls, target, "Clipped AdamW")
    assert ours.work < {"h100": 0.63, "v5p": 0.48}[target.name] * peer.work
    assert ours.kernels < {"h100": 0.65, "v5p": 1.05}[target.name] * peer.kernels
    assert ours.temporaries < 0.05 * ours.peak


def test_train_step_adds_into_the_window(target):
    ours, peer = both(many_calls, target, "`train_step`, scanned and checkpointed")
    work, temporaries = {"h100": (0.57, 0.1), "v5p": (0.8, 0.45)}[target.name]
    assert ours.work < work * peer.work
    assert ours.temporaries < temporaries * peer.temporaries


def test_without_axis_name_no_more_is_communicated_than_by_optax(target):
    ours, peer = both(meshes, target, "No `axis_name`, unrolled", SHALLOW)
    assert ours.communicated <= 1.05 * peer.communicated


@pytest.mark.parametrize(
    ("form", "gradients"),
    [
        ("`axis_name`", 1),
        # A reduce-scatter, and a gathering of the parameters.
        ("ZeRO-1", 0.25 + 1),
        ("FSDP, `axis_name`", 0.25 + 1),
        ("`train_step` over `accumulate(axis_name)`", 1),
    ],
)
def test_gradients_cross_devices_once_an_update(target, form, gradients):
    cost = meshes.cost(target, SHALLOW, form, "jaccum")
    sent = cost.communicated / hlo.nbytes(meshes.model_of(SHALLOW, form).params())
    assert 0.5 < sent < 1.05 * gradients

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fyolo.errors import OptionError
from fyolo.model import reference
from fyolo.model.architectures import ARCHITECTURES, build_architecture
from fyolo.pruning import prune_filters, prune_weights
from fyolo.pruning.structured import find_pools, find_prunable_groups, keep_channels
from tests.random_models import make_random_model, make_random_pixels, randomize_weights


def assert_same_outputs(first, second):
    pixels = make_random_pixels(first)
    for actual, expected in zip(reference.forward(first, pixels), reference.forward(second, pixels), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def zero_half_of_each_pool(model):
    """Zero the weights that read a random half of each pool. Return that model, and the masks of the other half."""
    group_ids, rng = find_prunable_groups(model), np.random.default_rng(0)
    unread = [group_id for pool in find_pools(group_ids) for group_id in rng.permutation(pool)[: len(pool) // 2]]
    masks = [~np.isin(ids, unread) for ids in group_ids]
    weights = dict(model.weights)
    for index, conv in model.iter_convs():
        if conv.groups == 1:
            weights[f"{index}.weight"] = weights[f"{index}.weight"] * masks[conv.inputs[0]][:, None, None]
    return replace(model, weights=weights), masks


@given(st.integers(0, 10_000))
def test_removing_unread_channels_keeps_the_outputs(seed):
    model, masks = zero_half_of_each_pool(make_random_model(seed))
    assert_same_outputs(keep_channels(model, masks), model)


@pytest.mark.parametrize("arch", ["yolo-lite", "m1", "m2"])
def test_the_least_important_filters_are_removed_first(arch):
    model, _ = zero_half_of_each_pool(randomize_weights(build_architecture(arch, 2, 64)))
    assert_same_outputs(prune_filters(model, 0.5, tile=4), model)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_halves(arch):
    model = build_architecture(arch, 2, 64)
    pruned = prune_filters(model, 0.5)
    assert 0.45 * model.macs < pruned.macs <= 0.5 * model.macs
    assert pruned.parameter_count < model.parameter_count
    assert all(new.channels % 16 == 0 for new, old in zip(pruned.shapes, model.shapes, strict=True) if new != old)


def test_residual_streams_shrink_too():
    model = build_architecture("m2", 2, 224)
    last_add = max(index for index, node in enumerate(model.graph) if node.op == "add")
    assert prune_filters(model, 0.25).shapes[last_add].channels < model.shapes[last_add].channels


def test_magnitude_pruning_zeroes_the_smallest_weights_and_nothing_else():
    model = randomize_weights(build_architecture("yolo-lite", 2))
    pruned = prune_weights(model, 0.75)
    for name, before in model.weights.items():
        after = pruned.weights[name]
        assert ((after == before) | (after == 0)).all()
        assert (after == 0).mean() == pytest.approx(0.75 if before.ndim > 1 else 0, abs=0.01)
        assert np.abs(before[0] - after[0]).max() <= np.abs(after[0][after[0] != 0]).min()


@pytest.mark.parametrize(
    ("prune", "fraction", "message"),
    [(prune_filters, 0.01, "at least"), (prune_filters, 50, "between 0 and 1"), (prune_weights, 1, "between 0 and 1")],
)
def test_an_unreachable_target_is_rejected(prune, fraction, message):
    with pytest.raises(OptionError, match=message):
        prune(build_architecture("m1", 2), fraction)

import math
import pickle
import statistics
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from replay_search import main

from foretune.autotune import search_shapes
from foretune.autotune.sampler import interpolation
from foretune.autotune.sampler.fitting import fit_table
from foretune.autotune.sampler.interpolation import features, fit_weights, interpolate
from foretune.autotune.sampler.keeping import keep
from foretune.autotune.sampler.shapes import shortlist
from foretune.kernels.configs.shape_index import ShapeIndex
from foretune.kernels.errors import ForetuneError, UsageError
from support.cost_models import MODELS

BLOCKS = {"block": [16, 64, 256, 1024, 4096]}


def distance_to_size(config, shape):
    return 1 + abs(math.log2(config["block"] / shape[0]))


@pytest.mark.parametrize("name", MODELS)
def test_few_configs_serve_unseen_shapes_better_than_the_nearest_winner(name):
    model = MODELS[name]
    shapes = model.shapes(130, seed=1)
    tuned, unseen = shapes[:30], shapes[30:]
    result = search_shapes(model.cost, model.space, tuned)
    winners = {shape: min(model.configs(), key=lambda config: model.cost(config, shape)) for shape in shapes}
    index = ShapeIndex(tuned)

    def share(choose):
        return statistics.geometric_mean(model.cost(winners[s], s) / model.cost(choose(s), s) for s in unseen)

    assert len(result.configs) <= 8
    assert all(result.choose(shape) in result.configs for shape in shapes)
    assert share(result.choose) > max(0.93, share(lambda shape: winners[index.closest(shape)[0][1]]))


def test_space_larger_than_the_trials_is_searched_within_them_and_no_pair_is_measured_twice():
    model, calls = MODELS["row_norm"], Counter()
    shapes = model.shapes(6, seed=2)

    def measure(config, shape):
        calls[shape, str(config)] += 1
        return model.cost(config, shape)

    result = search_shapes(measure, model.space, shapes, trials=16, seed=3)
    assert set(calls.values()) == {1}
    assert max(Counter(shape for shape, _ in calls).values()) <= 16
    assert all((shape, str(config)) in calls for shape in shapes for config in result.configs)
    assert search_shapes(model.cost, model.space, shapes[::-1], trials=16, seed=3).configs == result.configs


def test_far_size_gets_the_best_all_round_config():
    result = search_shapes(distance_to_size, BLOCKS, [(16,), (200,), (256,), (300,), (4096,)])
    assert [result.choose((size,))["block"] for size in (3, 4, 16384, 16385)] == [256, 16, 4096, 256]
    assert pickle.loads(pickle.dumps(result)).choose((10**12,)) == result.configs[0]


def test_config_that_fails_somewhere_is_used_only_near_where_it_ran():
    def measure(config, size):
        if config["block"] == 16 and size > 100:
            raise MemoryError
        return config["block"]

    result = search_shapes(measure, BLOCKS, [8, 32, 512, 2048])
    assert [result.choose(size)["block"] for size in (20, 1000, 10**9)] == [16, 64, 64]


def test_valid_may_take_the_shape_and_then_binds_every_choice():
    def divides(config, shape):
        return shape[0] % config["block"] == 0

    result = search_shapes(lambda config, shape: 1 / config["block"], BLOCKS, [(48,), (1024,), (2048,)], valid=divides)
    assert [result.choose((size,))["block"] for size in (3072, 1040)] == [1024, 16]
    with pytest.raises(UsageError, match="none of the kept configs"):
        result.choose((1001,))
    small = search_shapes(distance_to_size, BLOCKS, [(4096,)], valid=lambda config: config["block"] < 100)
    assert small.configs == [{"block": 64}]


@pytest.mark.parametrize("trials", [1, 2, 3])
def test_a_few_trials_still_give_a_choice(trials):
    result = search_shapes(distance_to_size, BLOCKS, [(16,), (256,), (4096,)], trials=trials)
    assert result.choose((100,)) in result.configs


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shapes": []}, "give a list of shapes"),
        ({"shapes": [(1,), (1, 2)]}, "number of axes"),
        ({"shapes": [(1.5,)]}, "whole sizes"),
        ({"shapes": [(-1,)]}, "whole sizes"),
        ({"trials": 0}, "trials"),
        ({"valid": lambda config: False}, "allows no config"),
        ({"measure": lambda config, shape: 1 / 0}, "ZeroDivisionError"),
        ({"measure": lambda config, shape: 0}, "ratios"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ForetuneError, match=message):
        search_shapes(**{"measure": distance_to_size, "space": BLOCKS, "shapes": [(1,), (2,)]} | change)


def test_choosing_for_another_number_of_axes_is_an_error():
    with pytest.raises(UsageError, match="2 axes"):
        search_shapes(distance_to_size, BLOCKS, [(16,)]).choose((1, 2))


def test_config_that_gains_next_to_nothing_is_not_kept():
    assert keep({(1,): [1.0, 1.01, 2.0], (2,): [1.01, 1.0, 2.0], (3,): [1.5, 1.51, 1.0]})[0] == [0, 2]


def test_shortlist_reaches_a_lone_size_before_more_of_a_crowd():
    winners = {(1000 + n,): f"crowd {n // 2}" for n in range(8)} | {(1,): "lone"}
    assert shortlist(winners, 2) == ["crowd 0", "lone"]


def test_axis_that_makes_no_difference_gets_less_weight():
    shapes = 16 * np.random.default_rng(0).integers(1, 100, (40, 2))
    lead = np.tanh(np.log(shapes[:, :1] / 500)) * [1, -1]
    (first, second, *_, alignment), _ = fit_weights(features(shapes), lead - lead.mean(0))
    assert (first > 3 * second, alignment) == (True, 0)


def test_interpolation_is_the_textbook_posterior_mean(monkeypatch):
    rng, shapes = np.random.default_rng(0), np.array(MODELS["scan"].shapes(25, seed=0))
    tuned, new, losses, weights = shapes[:20], shapes[20:], rng.random((20, 3)), rng.uniform(0.3, 2, 12)
    monkeypatch.setattr(interpolation, "fit_weights", lambda *data: (weights, 0.05))

    def covariance(these, those):
        gaps = abs(features(these)[:, None] - features(those))
        joint = np.linalg.norm(gaps * weights, axis=2) / interpolation._JOINT_REACH
        own = np.exp(-gaps / interpolation._OWN_REACH) @ weights**2 / sum(weights**2)
        return ((1 + joint) * np.exp(-joint) + own) / 2

    leads = losses - losses.mean(1, keepdims=True)
    mean, noisy = leads.mean(0), covariance(tuned, tuned) + 0.05 * np.eye(20)
    expected = mean + covariance(new, tuned) @ np.linalg.solve(noisy, leads - mean)
    np.testing.assert_allclose(interpolate(tuned, losses, new), expected, atol=1e-10)


def test_a_thousand_sizes_with_one_crossing_make_two_rows():
    first, second = fit_table({(size,): [size, 5120] for size in range(16, 16000, 16)})
    assert (str(first.sizes), first.order, str(second.sizes), second.order) == (
        "16..5120",
        (0, 1),
        "5121..15984",
        (1, 0),
    )


def test_config_that_wins_only_in_the_middle_gets_its_row():
    rows = fit_table({(4**power,): [1.0, 0.8 if 3 <= power <= 5 else 2.0] for power in range(9)})
    assert [(row.order[0], row.sizes.holds((256,))) for row in rows] == [(0, False), (1, True), (0, False)]


def test_result_that_the_last_release_pickled_still_chooses():
    result = pickle.loads((Path(__file__).parents[2] / "samples" / "release-0.2.0" / "shapes.pickle").read_bytes())
    assert [result.choose((size,))["block"] for size in (3, 20, 250, 4000)] == [256, 16, 256, 4096]


def test_replay_scores_the_shapes_that_were_not_tuned(tmp_path, capsys):
    path = tmp_path / "gpu.csv"
    path.write_text("n,16/4,64/8\n" + "".join(f"{n},2,1\n" for n in (1, 100, 10_000)))
    assert main([str(path), "--shapes", "1", "--seeds", "2"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["1", "gpu", "0.500", "1.000", "1.000", "1.000", "1"]
    assert main([str(path), "--shapes", "3"]) == 1
    path.write_text("n,16/4\n1,fast\n")
    assert main([str(path), "--shapes", "1"]) == 1
    assert "line 2: expected positive times" in capsys.readouterr().err

import pytest

from foretune.autotune.measure.timing import Timing, interleave


def test_every_round_samples_everyone_in_changing_order():
    calls = []
    timings = interleave({name: lambda name=name: calls.append(name) or 1.0 for name in "abc"}, rounds=10)
    rounds = [tuple(calls[start : start + 3]) for start in range(0, 30, 3)]
    assert all(sorted(order) == list("abc") for order in rounds)
    assert len(set(rounds)) > 1
    assert timings["a"] == Timing((1.0,) * 10)


def test_outliers_move_neither_median_nor_noise():
    timing = Timing((10, 10, 5, 10, 900))
    assert (timing.median, timing.noise) == (10, 0)


def test_shared_drift_cancels_but_own_noise_does_not():
    drift = (1, 2, 1.5, 3, 1.2)
    assert Timing(tuple(10 * d for d in drift)).beats(Timing(tuple(11 * d for d in drift)))
    assert not Timing((10,) * 5).beats(Timing((8, 14, 11, 9, 13)))


def test_timer_that_reads_nan_is_an_error():
    with pytest.raises(ValueError, match="nan"):
        interleave({"a": lambda: float("nan")}, rounds=1)

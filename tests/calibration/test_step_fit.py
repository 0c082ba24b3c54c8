"""The whole-step regression, against costs that are known because the test made them."""

from itertools import islice

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibration.harness.grid import Limits, grid
from calibration.steps.regression import fit_steps, predict
from planner.cost.step import StepCost
from planner.cost.work import padded
from planner.errors import InputError


def steps_of(shapes, window=0):
    return pd.DataFrame(
        {
            "prefill_requests": shape.sequences - shape.decodes,
            "prefill_tokens": shape.tokens - shape.decodes,
            "decode_requests": shape.decodes,
            "kv_tokens": shape.kv_tokens(),
            "pairs": shape.pairs(),
            "window_kv_tokens": window and shape.kv_tokens(window),
            "window_pairs": window and shape.pairs(window),
        }
        for shape in shapes
    )


SHAPES = list(islice(grid(Limits(8192, 1024, 32_768, 450_000)), 900))
SEEN, UNSEEN = steps_of(SHAPES[:400]), steps_of(SHAPES[400:])


def true_ms(steps, pad=lambda tokens: tokens):
    """A roofline with a jump past 128 tokens, and every other term."""
    tokens = (steps.prefill_tokens + steps.decode_requests).map(pad)
    return (
        np.maximum(5.5 + 1.2 * (tokens > 128), 0.025 * tokens)
        + 0.004 * (steps.prefill_requests + steps.decode_requests)
        + 5e-5 * steps.kv_tokens
        + 1e-6 * steps.pairs
        + 0.7 * (steps.prefill_requests > 0)
    )


def noisy(times, deviation=0.01):
    return times * np.random.default_rng(0).lognormal(0, deviation, len(times))


def test_a_known_cost_is_recovered_through_noise_and_outliers():
    measured = noisy(true_ms(SEEN))
    measured[::20] *= 4
    measured[7::50] /= 3
    fit = fit_steps(SEEN.assign(step_ms=measured), graph_padding=False)
    assert not fit.unidentified
    assert (fit.cost.kv_token_ms, fit.cost.pair_ms) == pytest.approx((5e-5, 1e-6), rel=0.05)
    assert (fit.cost.sequence_ms, fit.cost.prefill_ms) == pytest.approx((0.004, 0.7), rel=0.2)
    assert np.abs(predict(fit.cost, UNSEEN) / true_ms(UNSEEN) - 1).mean() < 0.01


def test_a_crowd_of_like_steps_does_not_outvote_the_rest():
    kv_tokens = np.linspace(100_000, 170_000, 20_000)
    crowd = SEEN.loc[[0] * 20_000].assign(decode_requests=32, kv_tokens=kv_tokens, step_ms=12.5)
    steps = pd.concat([SEEN.assign(step_ms=true_ms(SEEN)), crowd], ignore_index=True)
    assert fit_steps(steps, graph_padding=False).cost.kv_token_ms == pytest.approx(5e-5, rel=0.05)


def test_padding_moves_the_curve_and_does_not_make_a_decode_a_prefill():
    measured = true_ms(SEEN, lambda tokens: padded(tokens, 512))
    fit = fit_steps(SEEN.assign(step_ms=measured), graph_padding=True)
    assert fit.cost.graph_padding and fit.cost.prefill_ms == pytest.approx(0.7, rel=0.05)
    assert fit.errors().set_index("phase")["mean"]["decode"] < 0.005


def test_window_terms_are_told_from_full_ones():
    steps = steps_of(SHAPES[:400], window=1024)
    measured = true_ms(steps) + 2e-4 * steps.window_kv_tokens + 4e-6 * steps.window_pairs
    cost = fit_steps(steps.assign(step_ms=noisy(measured)), graph_padding=False).cost
    found = cost.kv_token_ms, cost.window_kv_token_ms, cost.window_pair_ms
    assert found == pytest.approx((5e-5, 2e-4, 4e-6), rel=0.15)


def test_the_band_holds_for_new_steps():
    fit = fit_steps(SEEN.assign(step_ms=noisy(true_ms(SEEN), 0.05)), graph_padding=False)
    errors = predict(fit.cost, UNSEEN) / noisy(true_ms(UNSEEN), 0.05) - 1
    assert 0.8 < (errors.abs() <= fit.band()).mean() < 0.97


def test_a_step_is_never_scored_by_a_fit_that_saw_its_neighbours():
    steps = SEEN.assign(step_ms=true_ms(SEEN))
    steps.loc[:15] = steps.loc[[0] * 16].assign(decode_requests=20_000, step_ms=5000).to_numpy()
    fit = fit_steps(steps, graph_padding=False)
    assert predict(fit.cost, steps[:1]) == pytest.approx(5000, rel=0.01)
    assert (fit.residuals.error[:16] < -0.5).all()


def test_what_decodes_at_one_context_cannot_tell_is_named_and_taken_from_the_prior():
    batch = np.tile([1, 2, 4, 8, 16, 32], 10)
    steps = SEEN[:60].assign(
        prefill_requests=0, prefill_tokens=0, decode_requests=batch, kv_tokens=1000 * batch, pairs=0
    )
    steps["step_ms"] = noisy(true_ms(steps))
    prior = StepCost((1, 220, 8192), (5.5, 5.5, 204.8), kv_token_ms=5e-5, pair_ms=1e-6)
    alone, helped = (fit_steps(steps, False, lender) for lender in (None, prior))
    assert set(alone.unidentified) == {"kv_token_ms", "pair_ms", "prefill_ms", "sequence_ms"}
    assert (alone.cost.kv_token_ms, helped.cost.kv_token_ms) == (0, 5e-5)
    assert predict(helped.cost, steps) == pytest.approx(true_ms(steps), rel=0.02)
    assert np.abs(predict(helped.cost, UNSEEN) / true_ms(UNSEEN) - 1).mean() < 0.1


@settings(max_examples=15)
@given(st.lists(st.floats(1e-3, 1e4), min_size=10, max_size=30), st.sampled_from([0, 1, 7]))
def test_any_times_give_a_cost_that_never_falls(times, stride):
    steps = SEEN.iloc[np.arange(len(times)) * stride].assign(step_ms=times)
    cost = fit_steps(steps.reset_index(), graph_padding=True).cost
    assert (np.diff(cost.curve(np.arange(1, 20_000))) >= -1e-9).all()


def test_too_few_steps_are_refused():
    with pytest.raises(InputError, match="at least 10"):
        fit_steps(SEEN[:9].assign(step_ms=1.0), graph_padding=False)

"""Step costs that no measurement covers say so, and have a wider band."""

from dataclasses import replace

import pytest

from calibration.harness.layout import check_supported
from planner.catalog.gpus import GPUS
from planner.catalog.models import MODELS, find_model
from planner.cost.profile import Profile, Target
from planner.cost.select import Costs
from planner.cost.step import StepCost, plain_work
from planner.deployment import Deployment
from planner.errors import InputError

PLAIN = Deployment(model=MODELS["llama-3.1-8b"], gpu=GPUS["h100"])
STEP = StepCost((1, 8192), (5.0, 200.0), kv_token_ms=1e-4, host_ms=1.0)
MEASURED = Profile(
    "mine", "measured", "h100", "vLLM", 0.05, target=Target(PLAIN.model.name), step=STEP
)
SOURCES = {"composed": Costs(), "stored": Costs(stored=lambda gpu: [MEASURED])}
FEATURES = {
    "pipeline parallelism": {"pipeline_parallel_size": 2},
    "speculative decoding": {"num_speculative_tokens": 2, "acceptance_length": 2.0},
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("feature", FEATURES)
def test_the_result_says_so_once(source, feature):
    usual, cost = (SOURCES[source].of(d) for d in (PLAIN, replace(PLAIN, **FEATURES[feature])))
    assert cost.profile == usual.profile and cost.band > max(0.2, usual.band)
    (added,) = cost.caveats[len(usual.caveats) :]
    assert added.startswith("No ") and f"covers {feature}" in added


@pytest.mark.parametrize("feature", FEATURES)
def test_a_given_step_cost_is_left_alone(feature):
    cost = Costs(step=STEP).of(replace(PLAIN, **FEATURES[feature]))
    assert (cost.step, cost.band, cost.caveats) == (STEP, 0, ())


def test_stages_pay_for_hand_overs_and_for_the_slowest():
    even, uneven = (
        SOURCES["stored"].of(replace(PLAIN, pipeline_parallel_size=pp)).step for pp in (4, 5)
    )
    at_link_speed_ms = 3 * 8192 * 2 * 4096 * 2 / 450e6
    assert at_link_speed_ms < even.curve(8192) - 200 < 2 * at_link_speed_ms
    assert even.kv_token_ms == STEP.kv_token_ms
    assert uneven.kv_token_ms / 5 == pytest.approx(STEP.kv_token_ms * 7 / 32)
    assert uneven.host_ms == STEP.host_ms


def test_a_prefill_pool_with_other_stages_has_its_own_cost():
    cost = Costs().of(replace(PLAIN, prefill_replicas=1, prefill_pipeline_parallel_size=2))
    assert cost.step == Costs().of(PLAIN).step
    assert cost.prefill.step == Costs().of(replace(PLAIN, pipeline_parallel_size=2)).step
    assert "pipeline" in cost.caveats[-1]


@pytest.mark.parametrize(
    ("stem", "state_bytes", "label"),
    [
        ("Qwen3.5-27B", 48 * 48 * 128 * 128 * 4, "gated-delta"),
        ("Nemotron-3-Nano-30B", 49e6, "Mamba"),
    ],
)
def test_recurrent_layers(reference_data, stem, state_bytes, label):
    model = find_model(str(reference_data / "model-configs" / "traps" / f"{stem}.json"))
    cost = Costs().of(replace(PLAIN, model=model))
    if label == "Mamba":
        assert "covers Mamba layers" in cost.caveats[-1] and cost.band > 0.2
    else:  # its kernels were timed, and checked against whole steps
        assert not cost.caveats
    decodes, prefill = (cost.step.gpu_ms(plain_work(256, n, 0, 0)) for n in (256, 1))
    assert decodes - prefill + cost.step.prefill_ms > 255 * 2 * state_bytes / 3.35e9
    with pytest.raises(InputError, match=f"no kernel for {label}"):
        check_supported(model, 1)

"""What engines, ranks and drafts do to a composed step."""

from dataclasses import replace

import pytest

from planner.cost.profile import Profile, Target
from planner.cost.select import Costs
from planner.cost.step import StepCost, plain_work
from planner.engines import deploy

DEEPSEEK = {"model": "deepseek-r1", "gpu": "b200"}
STEP = StepCost((1, 8192), (5.0, 200.0))


def cost(**settings):
    return Costs().of(deploy(settings))


@pytest.mark.parametrize(
    ("scheduler", "profile"),
    [("vllm", "b200"), ("sglang", "b200-sglang"), ("trtllm", "b200-trtllm"), ("tgi", "b200")],
)
def test_each_engine_has_its_profile(scheduler, profile):
    assert cost(model="llama-3.1-8b", gpu="b200", scheduler=scheduler).profile.name == profile


def test_a_stored_profile_prices_only_its_engine_and_layout():
    model = {"model": "qwen3-30b-a3b", "gpu": "h100"}
    anyone = Profile("mine", "measured", "h100", "", 0.05, target=Target(model["model"]), step=STEP)

    def chosen(profile, **settings):
        return Costs(stored=lambda _: [profile]).of(deploy(model | settings)).profile.name

    assert chosen(anyone) == chosen(anyone, scheduler="sglang") == "mine"
    assert chosen(anyone, data_parallel_size=2) == "h100"
    assert chosen(replace(anyone, scheduler="vllm"), scheduler="sglang") == "h100-sglang"
    assert chosen(replace(anyone, scheduler="vllm"), scheduler="orca") == "mine"


def test_ranks_share_the_reading_of_the_experts():
    def shared_ms(ranks):
        step = cost(**DEEPSEEK, data_parallel_size=ranks, enable_expert_parallel=True).step
        return step.shared(1024)

    # So many tokens reach every expert: 609 GiB in all, at 7.7 TB/s.
    for ranks in (8, 32):
        least_ms = 609 * 2**30 / 7.7e9 / ranks
        assert least_ms < shared_ms(ranks) < 4 * least_ms


def test_each_draft_pays_for_reading_the_output_head():
    def decode_ms(**drafts):
        return cost(**DEEPSEEK, tp=8, **drafts).step.gpu_ms(plain_work(1, 1, 1000, 0))

    speculating = {"acceptance_length": 1.5}
    one, three = (decode_ms(num_speculative_tokens=k, **speculating) for k in (1, 3))
    head_ms = 129_280 * 7168 * 2 / 8 / 7.7e9
    assert one - decode_ms() > head_ms
    assert three - decode_ms() == pytest.approx(3 * (one - decode_ms()), rel=0.1)
    free = decode_ms(num_speculative_tokens=3, speculative_method="ngram", **speculating)
    assert free == pytest.approx(decode_ms(), rel=0.01)


def test_a_short_prefill_waits_for_the_hosts_launches():
    step = cost(**DEEPSEEK, tp=8, scheduler="sglang").step
    prefill, decodes = plain_work(64, 1, 0, 2048), plain_work(64, 64, 0, 0)
    assert step.step_ms(prefill, overlap=True) == step.launch_ms > step.gpu_ms(prefill)
    assert step.step_ms(decodes, overlap=True) == step.gpu_ms(decodes)

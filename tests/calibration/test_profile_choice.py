"""Which deployments a measured profile prices."""

import json
from dataclasses import replace

import pandas as pd
import pytest

from planner.catalog.models import MODELS, find_model
from planner.cost.bundled import bundled_profile
from planner.cost.profile import Profile, Target, Withheld, model_label
from planner.cost.select import Costs, target_of
from planner.cost.step import StepCost
from planner.deployment import Deployment
from planner.engines import deploy
from planner.errors import InputError
from planner.store.costs import load_costs

LLAMA_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def config(tmp_path):
    def write(folder, **changes):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "config.json").write_text(json.dumps(LLAMA_8B | changes))
        return str(tmp_path / folder)

    return write


@pytest.fixture
def measure(servecast, tmp_path):
    def import_and_fit(model, tp=1):
        rows = [(0, 0, n, 100 * n * (1 + n % 3), 7 + 0.05 * n) for n in range(1, 61)]
        rows += [(1, 100 * n, 0, 0, 7 + 5 * n) for n in range(1, 9)]
        columns = ["prefill_requests", "prefill_tokens", "decode_requests", "decode_context_tokens"]
        path = tmp_path / "steps.csv"
        pd.DataFrame(rows, columns=[*columns, "step_ms"]).to_csv(path, index=False)
        servecast("calibrate", "import", path, "--gpu", "h100", "--model", model, "--tp", tp)
        servecast("calibrate", "fit", "--model", model)

    return import_and_fit


def cost_of(model, **settings):
    deployment = deploy({"model": model, "gpu": "h100", **settings})
    return load_costs(None, None, None).of(deployment)


def measured(target):
    return Profile(
        "mine", "measured", "h100", "vLLM", 0.1, target=target, step=StepCost.parse("base_ms=5")
    )


def test_a_profile_follows_the_architecture_and_not_the_folder(config, measure):
    small = config("a/model", num_hidden_layers=4)
    measure(small)
    assert cost_of(small).profile.source == "measured"
    assert cost_of(config("copy", num_hidden_layers=4)).profile.source == "measured"
    assert cost_of(config("b/model")).profile.source == "composed"


def test_a_config_shares_a_built_in_profile_only_if_it_has_that_shape(config, measure):
    measure("llama-3.1-8b")
    assert cost_of(config("tuned")).profile.source == "measured"
    assert cost_of(config("llama-3.1-8b", num_key_value_heads=32)).profile.source == "composed"


def test_published_configs_find_the_profiles_of_their_built_in_models(reference_data):
    found = 0
    for path in (reference_data / "model-configs").glob("*.json"):
        for known in MODELS.values():
            if path.stem.endswith(known.source.partition("/")[2]):
                label = model_label(find_model(str(path)))
                assert Target(label).nameless() == Target(known.name).nameless(), path
                found += 1
    assert found >= 5


def test_labels_stay_as_stored_profiles_hold_them(config):
    assert model_label(find_model(config("tuned"))) == "tuned@9909acd3"


def test_a_result_names_the_measured_profile_that_it_could_not_use(measure):
    measure("llama-3.1-8b", tp=2)
    cost = cost_of("llama-3.1-8b", tp=4)
    assert cost.profile.source == "composed"
    assert any("it is for llama-3.1-8b at TP 2" in caveat for caveat in cost.caveats)
    assert not any("measured profile" in caveat for caveat in cost_of("qwen3-8b").caveats)


@pytest.mark.parametrize("dealt", [False, True])
def test_expert_parallelism_has_profiles_of_its_own(dealt):
    settings = {"model": "mixtral-8x7b", "gpu": "h100", "tp": 2}
    same, other = (
        deploy(settings | {"enable_expert_parallel": flag}) for flag in (dealt, not dealt)
    )
    costs = Costs(stored=lambda _: [measured(target_of(same))])
    assert [costs.of(d).profile.source for d in (same, other)] == ["measured", "composed"]


def test_without_a_model_the_tp_must_still_match_and_unlimited_memory_is_said():
    costs = Costs(profile=measured(Target("some-model", tp=2)))
    with pytest.raises(InputError, match="Give --tp 2"):
        costs.of(Deployment())
    assert "unlimited" in costs.of(Deployment(tp=2)).caveats[0]
    assert not costs.of(Deployment(tp=2, kv_cache_tokens=100_000)).caveats


def test_a_plan_names_the_profile_that_it_passed_over():
    deployment = deploy({"model": "llama-3.1-8b", "gpu": "h100"})
    fitting, other_tp = (measured(Target("llama-3.1-8b", tp)) for tp in (1, 2))
    worse = {"name": "worse", "withheld": Withheld("It is noisy.")}
    kernels = replace(bundled_profile(deployment.gpu), **worse)
    for stored, chosen, said in [
        ([replace(fitting, **worse), fitting], "mine", "`calibrate use worse`"),
        ([other_tp, replace(fitting, **worse)], "h100", "`calibrate use worse`"),
        ([kernels], "h100", "`calibrate use worse`"),
        ([replace(fitting, scheduler="sglang")], "h100", "--scheduler sglang, not vllm"),
        ([kernels, other_tp, fitting, replace(fitting, **worse)], "mine", None),
    ]:
        cost = Costs(stored=lambda _, stored=stored: stored).of(deployment)
        notes = [said in text for text in cost.caveats if text.startswith("The measured")]
        assert (cost.profile.name, notes) == (chosen, [True] if said else [])


@pytest.mark.parametrize(
    ("phases", "lacking"),
    [(["decode"], True), (["mixed", "prefill"], True), (["decode", "mixed"], False), ([], False)],
)
def test_a_stored_default_that_lacks_a_kind_of_step_stays_and_is_doubted(phases, lacking):
    old = replace(measured(Target("llama-3.1-8b")), held_out_error=dict.fromkeys(phases, 0.01))
    cost = Costs(stored=lambda _: [old]).of(deploy({"model": "llama-3.1-8b", "gpu": "h100"}))
    assert cost.profile == old and any("Measure again" in text for text in cost.caveats) == lacking

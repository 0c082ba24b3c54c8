"""`servecast compare`: the trade-offs that the shipped examples show, and mistakes in a file."""

from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(servecast):
    def run(name, *flags):
        found = servecast("compare", EXAMPLES / f"{name}.yaml", *flags, "--json").json
        return list(found["configurations"].values())

    return run


def test_a_smaller_token_budget_lowers_itl_and_raises_ttft(example):
    large, middle, small = example("token_budget")
    assert large["itl_ms"]["p99"] > 1.5 * middle["itl_ms"]["p99"] > 3 * small["itl_ms"]["p99"]
    assert large["ttft_ms"]["p99"] < middle["ttft_ms"]["p99"] < small["ttft_ms"]["p99"]


def test_a_sequence_cap_holds_itl(example):
    uncapped, uncapped_2x, capped, capped_2x = example("sequence_cap")
    assert uncapped_2x["itl_ms"]["p50"] > 2 * uncapped["itl_ms"]["p50"]
    assert capped_2x["itl_ms"]["p50"] < 1.25 * capped["itl_ms"]["p50"]
    assert capped_2x["attribution"]["binding"] == "sequence_limit"


def test_paging_admits_more_than_reservation(example):
    paged, limit, model = example("paging")
    assert paged["mean_batch_size"] > 1.5 * limit["mean_batch_size"] > 3 * model["mean_batch_size"]
    assert (
        paged["kv_wasted_share"] < 0.04 < 0.6 < limit["kv_wasted_share"] < model["kv_wasted_share"]
    )


def test_continuous_batching_gains_little_on_equal_lengths_or_with_no_queue(example):
    means = [each["e2e_ms"]["mean"] for each in example("continuous_batching")]
    mixed, equal, quiet = (means[i] / means[i + 1] for i in (0, 2, 4))
    assert mixed > 10 and 0.9 < equal < 1.15 and 0.9 < quiet < 1.15


def test_prefix_aware_routing_raises_the_hit_rate(example, reference_data):
    trace = reference_data / "traces" / "mooncake_conversation.jsonl"
    *blind, aware = (
        each["prefix_hit_rate"] for each in example("prefix_routing", "--trace", trace)
    )
    assert aware > 2 * max(blind)


def test_disaggregation_removes_interference_and_loses_on_a_slow_link(example):
    together, apart, slow = example("disaggregation")
    assert together["gpus"] == apart["gpus"]
    assert apart["itl_ms"]["p99"] < together["itl_ms"]["p99"] / 3
    assert slow["e2e_ms"]["mean"] > 2 * together["e2e_ms"]["mean"]
    assert slow["attribution"]["binding"] == "kv_transfer"


def test_the_table_has_a_column_for_each_configuration(servecast):
    shown = servecast("compare", EXAMPLES / "engines.yaml").out
    assert ["vllm", "sglang", "trtllm", "tgi", "sarathi"] in map(str.split, shown.splitlines())
    assert "ttft.p99=500ms" in shown


def test_a_configuration_equals_the_replay_with_its_flags(servecast, log, tmp_path):
    trace = log([(i, 20, 5) for i in range(9)])
    (tmp_path / "s.yaml").write_text(
        "{trace: trace.csv, step_cost: base_ms=3, max-num-seqs: 1, rate-scale: 2, configurations:\n"
        "  {a: {scheduler: tgi, max-batch-size: 4, tensor-parallel-size: 2, slo: ttft.p50=1s}}}"
    )
    flags = "--step-cost base_ms=3 --rate-scale 2 --scheduler tgi --max-num-seqs 4 --tp 2"
    alone = servecast("replay", trace, *flags.split(), "--slo", "ttft.p50=1s", "--json").json
    assert servecast("compare", tmp_path / "s.yaml", "--json").json["configurations"] == {
        "a": alone
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "configurations: {a: {max-num-seq: 1}}",
            "'a': Unknown key 'max-num-seq'. Did you mean 'max-num-seqs'?",
        ),
        ("configuration: {a: {}}", "Did you mean 'configurations'?"),
        ("configurations: {a: {router: round-robbin}}", "Did you mean 'round-robin'?"),
        ("configurations: {a: {no-async-scheduling: true}}", "`async-scheduling: false`"),
        ("configurations: {a: {replicas: many}}", "replicas is 'many'. Give a whole number"),
        ("configurations: {a: {replicas: yes}}", "replicas is not a switch"),
        ("configurations: {a: {replicas: 0}}", "'a': --replicas is 0"),
        ("configurations: {a: {tp: 1, tensor-parallel-size: 2}}", "given twice"),
        ("configurations: {a: {}, a: {}}", "line 3 repeats 'a'"),
        ("configurations: {a: [1]}", "as `key: value`"),
        ("configurations: [a]", "Add `configurations:`"),
        ("configurations: {a: {trace: null}}", "No trace"),
        ("configurations: {a: {trace: absent.csv}}", "absent.csv"),
        ("configurations: {a: {slo: fast}}", "Cannot read the SLO"),
        ("configurations: {a: {pad-prompts: !!bool maybe}}", "Not valid YAML"),
        ("configurations: {a: {window: !!timestamp noon}}", "Not valid YAML"),
        ('configurations: {a: {trace: ["a\\0b"]}}', "trace holds a character"),
        ('configurations: {a: {profile: "\\ud800"}}', "profile"),
        ("configurations: {a: {", "Not valid YAML"),
        ("configurations: !!python/object/apply:os.getcwd []", "Not valid YAML"),
    ],
)
def test_a_mistake_is_reported_with_its_key(servecast, log, tmp_path, text, words):
    log([(0, 1, 1)])
    (tmp_path / "s.yaml").write_text(f"trace: trace.csv\nstep-cost: base_ms=1\n{text}")
    error = servecast("compare", tmp_path / "s.yaml", status=2).err
    assert "s.yaml: " in error and words in error


def test_names_and_numbers_are_as_typed(servecast, log, tmp_path):
    log([(0, 1, 1)])
    names = ["0.9", "0.90", "1.10", "on", "off", "1", "null", "064"]
    listed = "".join(f"  {name}: {{max-num-seqs: 064}}\n" for name in names)
    text = f"trace: trace.csv\nstep-cost: base_ms=1\nconfigurations:\n{listed}"
    (tmp_path / "s.yaml").write_text(text, encoding="utf-16")
    found = servecast("compare", tmp_path / "s.yaml", "--json").json["configurations"]
    assert list(found) == names and "--max-num-seqs 64 " in found["on"]["launch_command"]


def test_host_memory_does_more_than_any_router_when_histories_outgrow_the_gpus(example):
    in_turn, *routed, offloaded = example("agents")
    assert all(in_turn["prefix_hit_rate"] < each["prefix_hit_rate"] < 0.7 for each in routed)
    assert offloaded["prefix_hit_rate"] > 0.9
    assert [each["slo"][0]["met"] for each in (*routed, offloaded)] == [False, False, False, True]

"""The scaling rule reads the same from every source, and says what is wrong with it."""

import pytest

from planner.deployment import Autoscale
from planner.engines import deploy
from planner.errors import InputError
from tests.test_settings import by_column, by_flag, by_keyword, by_scenario, by_url

WHOLE = "min=1,max=8,metric=requests,target=32,startup=180s,interval=15s,cooldown=300s"


@pytest.mark.parametrize("source", [by_flag, by_scenario, by_keyword, by_url])
def test_every_source_reads_a_rule(source, tmp_path):
    text = " Max = 8, min=2,metric=KV,target=80%,startup=1m30s,"
    rule = deploy({"autoscale": source({"autoscale": text}, tmp_path)["autoscale"]}).autoscale
    assert rule == Autoscale(min=2, max=8, metric="kv", target=0.8, startup_s=90)


def test_a_table_takes_a_rule_with_semicolons(tmp_path):
    read = by_column({"autoscale": "max=8;target=32"}, tmp_path)["autoscale"]
    assert str(Autoscale.parse(read)) == WHOLE


@pytest.mark.parametrize("source", [by_scenario, by_keyword])
def test_a_rule_may_be_a_mapping(source, tmp_path):
    read = source({"autoscale": {"max": 8, "target": 32}}, tmp_path)["autoscale"]
    assert str(deploy({"autoscale": read}).autoscale) == WHOLE


def test_a_fleet_starts_at_its_floor_unless_it_is_told_otherwise():
    rule = {"autoscale": "min=3,max=8,target=4"}
    assert (deploy(rule).replicas, deploy(rule | {"replicas": 5}).replicas) == (3, 5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max=8", "needs target"),
        ("8", "Cannot read '8'"),
        ("max=8,targt=3", "Did you mean 'target'"),
        ("max=8,max=9,target=1", "max twice"),
        ("min=0,max=8,target=1", "scale to zero"),
        ("min=9,max=8,target=1", "min is 9"),
        ("max=2.5,target=1", "whole number"),
        ("max=8,target=nan", "finite"),
        ("max=8,target=0", "target in --autoscale is 0"),
        ("max=8,target=80,metric=kv", "share of the cache"),
        ("max=8,target=80%", "metric=kv"),
        ("max=8,target=1,metric=cpu", "Unknown metric"),
        ("max=8,target=1,startup=180", "Give a unit"),
        ("max=8,target=1,interval=0", "interval"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        deploy({"autoscale": text})

"""What a server says of itself, in each engine's own way."""

import asyncio

import pytest

from calibration.endpoint.client import Client
from calibration.endpoint.server import survey

SGLANG = {"/v1/models": {"data": [{"id": "served", "owned_by": "sglang", "max_model_len": 2048}]}}


@pytest.mark.parametrize(
    ("pages", "words"),
    [
        ({"/info": {"router": "text-generation-router"}}, "TGI cannot be measured"),
        (SGLANG, "--enable-mixed-chunk"),
        (SGLANG | {"/server_info": {"enable_mixed_chunk": False}}, "--enable-mixed-chunk"),
        (SGLANG | {"/server_info": {"enable_mixed_chunk": True, "dp_size": 2}}, "several engines"),
    ],
)
def test_an_engine_that_cannot_be_timed_gets_no_load(serve, calibrate, pages, words):
    server = serve(strict=True, pages=pages)
    assert words in calibrate(server, status=2).err and not server.prompts


def test_sglang_states_its_own_limits(serve, calibrate):
    info = {"enable_mixed_chunk": True, "max_total_num_tokens": 9000, "chunked_prefill_size": 256}
    said = calibrate(serve(strict=True, pages=SGLANG | {"/server_info": info}), budget="20s").err
    assert "--scheduler sglang" in said and "--kv-cache-tokens 9000" in said
    assert "--enable-metrics" in said


def test_sglang_is_known_by_its_metrics_alone(serve, calibrate):
    server = serve(strict=True, sglang=True)
    assert "--enable-mixed-chunk" in calibrate(server, status=2).err and not server.prompts


@pytest.mark.parametrize("strangers_after_s", [None, 12])
def test_sglangs_metrics_give_its_pool_and_show_other_traffic(serve, calibrate, strangers_after_s):
    pages = {"/get_server_info": {"enable_mixed_chunk": True, "chunked_prefill_size": 256}}
    server = serve(strict=True, sglang=True, pages=pages, strangers_after_s=strangers_after_s)
    said = calibrate(server, budget="30s").err
    assert "--kv-cache-tokens 9000" in said and "--enable-metrics" not in said
    assert ("Other traffic is disturbing" in said) == bool(strangers_after_s)


@pytest.mark.parametrize(("model", "groups"), [("llama-3.1-8b", 1), ("gpt-oss-20b", 2), ("toy", 1)])
def test_a_block_holds_one_group_of_layers(serve, model, groups):
    client = Client(serve(blocks=1000).url, stall_s=5)
    server = asyncio.run(survey(client, None, {"model": model}))
    assert server.settings["kv_cache_tokens"] == 1000 * 16 // groups

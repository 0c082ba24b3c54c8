"""Exchanges between GPUs, against the measured tables that their constants were read from."""

import numpy as np
import pandas as pd
import pytest

from planner.catalog.gpus import GPUS
from planner.catalog.ops import MoeOp
from planner.catalog.precision import Precision
from planner.cost import links
from planner.cost.bundled import bundled_profile
from planner.cost.composer import SORTS_ALL
from planner.cost.experts import experts_ms
from planner.cost.tables import Tables


def deepseek(ep, precision="fp8"):
    return MoeOp(256, 8, ep, 2048, 7168, True, Precision(precision))


def table(data, path):
    return pd.read_parquet(data / "kernels-more" / f"{path}_perf.parquet")


@pytest.mark.parametrize("nodes", [2, 4, 8])
def test_all_to_all_over_a_network_follows_deepep(reference_data, nodes):
    rows = table(reference_data, "h100_sxm/comm/sglang/0.5.6.post2/wideep_deepep_ll").query(
        "node_num == @nodes and hidden_size == 7168 and num_topk == 8 and num_experts == 256"
    )
    measured = (rows.dispatch_avg_t_us + rows.combine_avg_t_us) / 1e3
    composed = links.all_to_all_ms(GPUS["h100"], deepseek(8 * nodes), rows.num_token.to_numpy())
    assert len(rows) > 8 and np.abs(composed / measured - 1).mean() < 0.15


@pytest.mark.parametrize("gpus", [8, 16, 32, 64])
def test_all_to_all_in_a_rack_follows_tensorrt_llm(reference_data, gpus):
    rows = table(reference_data, "gb200/comm/trtllm/1.3.0rc10/trtllm_alltoall").query(
        "moe_ep_size == @gpus and moe_dtype == 'fp8' and kernel_source == 'NVLinkTwoSided'"
    )
    measured = rows.groupby("num_tokens").latency.sum()
    composed = links.all_to_all_ms(GPUS["gb200"], deepseek(gpus), measured.index.to_numpy())
    assert len(measured) > 8 and np.abs(composed / measured - 1).mean() < 0.25


@pytest.mark.parametrize("gpus", [4, 8, 16])
def test_gathering_and_scattering_follow_nccl(reference_data, gpus):
    rows = table(reference_data, "gb200/comm/nccl/2.23/nccl").query(
        "num_gpus == @gpus and nccl_dtype == 'half' and 8192 <= message_size <= 2**26"
    )
    each = rows.pivot_table("latency", "message_size", "op_name")
    measured = each.all_gather + each.reduce_scatter
    composed = links.gather_and_scatter_ms(GPUS["gb200"], gpus, 2.0 * measured.index.to_numpy())
    assert len(measured) > 8 and np.abs(composed / measured - 1).mean() < 0.25


def test_tp_across_a_network_costs_more_than_in_a_rack():
    def all_reduce(gpu, gpus):
        tables = Tables(bundled_profile(GPUS[gpu]).kernels.tables, GPUS[gpu])
        return links.all_reduce_ms(tables, gpus, np.array([2.0**14, 2.0**27]))

    assert (all_reduce("b200", 16) > all_reduce("gb200", 16)).all()
    # Each GPU sends at least its eighth of the message to the other node, at 50 GB/s.
    assert all_reduce("b200", 16)[1] - all_reduce("b200", 8)[1] > 2**24 / 50e6


@pytest.mark.parametrize("ep", [4, 8])
@pytest.mark.parametrize(
    ("gpu", "dtype", "kernel"), [("b200", "nvfp4", "min_latency"), ("h100", "fp8_block", "cutlass")]
)
def test_the_busiest_gpu_follows_rows_that_no_fit_saw(reference_data, gpu, dtype, kernel, ep):
    """Only TensorRT-LLM's tables route tokens as a server with expert parallelism does."""
    rows = table(reference_data, f"{gpu}_sxm/moe/trtllm/1.3.0rc20/moe").query(
        "hidden_size == 7168 and inter_size == 2048 and num_experts == 256 and moe_tp_size == 1 "
        "and moe_ep_size == @ep and distribution == 'power_law_1.01' and 8 <= num_tokens <= 8192 "
        "and moe_dtype == @dtype and kernel_source.str.endswith(@kernel)"
    )
    fitted = bundled_profile(GPUS[gpu], "trtllm").kernels.tables[f"moe/{dtype}"]
    composed = experts_ms(fitted, deepseek(ep), rows.num_tokens.to_numpy(), 1, gpu in SORTS_ALL)
    assert len(rows) > 8 and np.abs(composed / rows.latency - 1).mean() < 0.2

import pytest

from planner.cost.work import largest_graph, padded


@pytest.mark.parametrize(("max_num_seqs", "largest"), [(64, 128), (256, 512), (1024, 512)])
def test_padding_is_to_vllms_graph_sizes(max_num_seqs, largest):
    sizes = [size for size in (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)) if size <= largest]
    for tokens in range(1, 600):
        wanted = min((size for size in sizes if size >= tokens), default=tokens)
        assert padded(tokens, largest_graph(max_num_seqs, 8192)) == wanted

"""Hash ids are opaque, and equal ids in a trace mean equal prefixes."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planner.errors import InputError


def native(*requests):
    fields = ("arrival_s", "prompt_tokens", "hash_ids")
    records = (dict(zip(fields, request, strict=True), output_tokens=1) for request in requests)
    return "\n".join(map(json.dumps, records))


def id_lists(trace):
    return [ids.tolist() for ids in np.split(trace.prefixes.ids, trace.prefixes.offsets[1:-1])]


@settings(max_examples=40)
@given(
    st.lists(
        st.lists(
            st.sampled_from([0, 2**32, 2**64 - 1, 2**64 - 2, -1, "ab"]), min_size=1, max_size=4
        ),
        min_size=1,
        max_size=6,
    )
)
def test_ids_are_equal_exactly_where_prefixes_are(read, lists):
    newest_first = [(-index + 9, 64, ids) for index, ids in enumerate(lists)]
    trace = read(native(*newest_first), tokens_per_hash=16)
    prefixes = [tuple(ids[: n + 1]) for ids in lists[::-1] for n in range(len(ids))]
    ids = list(itertools.chain(*id_lists(trace)))
    assert len(set(zip(prefixes, ids, strict=True))) == len(set(prefixes)) == len(set(ids))
    assert max(ids) == len(set(ids)) - 1


@pytest.mark.parametrize("cell", ["[7, 8]", "7 8", "7;8", "['x', 'y']", '[""x"",""y""]'])
def test_lists_in_a_cell(read, cell):
    text = f'arrival_s,prompt_tokens,output_tokens,hash_ids\n0,99,1,"{cell}"\n1,99,1,\n2,99,1,[]\n'
    assert id_lists(read(text + f'3,99,1,"{cell}"', tokens_per_hash=16)) == [[0, 1], [], [], [0, 1]]


def test_block_size_is_inferred_or_asked(read):
    assert read(native((0, 65, [1, 2]), (1, 192, [1, 2, 3]))).prefixes.tokens_per_hash == 64
    with pytest.raises(InputError, match="--tokens-per-hash"):
        read(native((0, 1000, [1]), (1, 900, [1])))
    assert read(native((0, 10, [])), tokens_per_hash=16).prefixes is None


def test_mooncake_keys_with_other_blocks_are_flagged(read):
    trace = read('{"timestamp": 0, "input_length": 40, "output_length": 1, "hash_ids": [1, 2, 3]}')
    assert trace.prefixes.tokens_per_hash == 16
    assert "--time-unit" in trace.warnings[0]


def test_ids_beyond_the_prompt_are_dropped_aloud(read):
    trace = read(native((0, 17, [1, 2, 3])), tokens_per_hash=16)
    assert id_lists(trace) == [[0, 1]]
    assert "more hash_ids than fit" in trace.warnings[0]


def test_parts_of_one_log_share_ids_but_separate_logs_do_not(read):
    first = native((0, 16, [5]), (10, 16, [5]))
    assert id_lists(read(first, native((10, 16, [5])), tokens_per_hash=16)) == [[0], [0], [0]]
    assert id_lists(read(first, native((5, 16, [5])), tokens_per_hash=16)) == [[0], [1], [0]]

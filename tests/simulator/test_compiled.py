"""The compiled code equals its source run as Python, stays in bounds, and frees what it takes."""

import ast
import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba.core.caching import NullCache
from numba.core.runtime import rtsys

from planner import simulator
from planner.simulator.jit import allocating, entry, kernel, zeros
from tests.simulator.test_combinations import coasted, draw, draw_ranks, served, summed


def in_another_process(function, **environment):
    code = f"from tests.simulator.test_compiled import {function}; print({function}())"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr
    return done.stdout.strip()


def fingerprint():
    results = [served(*draw(seed)) for seed in range(60)]
    results += [served(*draw_ranks(seed)) for seed in range(10)]
    results += [coasted(seed) for seed in range(30)]
    results += [summed(seed) for seed in range(30)]
    return [(r.requests.tolist(), r.measured.parts.tolist()) for r in results]


@pytest.mark.parametrize("switch", ["NUMBA_DISABLE_JIT", "NUMBA_BOUNDSCHECK"])
def test_compiled_equals_interpreted_and_stays_in_bounds(switch, tmp_path):
    other = in_another_process("fingerprint", NUMBA_CACHE_DIR=str(tmp_path), **{switch: "1"})
    same = other == str(fingerprint())  # too long for pytest to compare
    assert same


def unfreed_after(work):
    work()  # loading and compiling keep some memory for good
    gc.collect()
    before = rtsys.get_allocation_stats()
    work()
    gc.collect()
    after = rtsys.get_allocation_stats()
    assert after.alloc > before.alloc
    return (after.alloc - after.free) - (before.alloc - before.free)


def leaks():
    """Of the simulator under every policy, and of one function with and without its mark."""

    def probe(mark):
        @mark
        def count():
            return len(zeros(4, np.int64))

        def call():
            return count()

        compiled = entry(call)
        compiled._cache = NullCache()
        return unfreed_after(compiled)

    replays = unfreed_after(lambda: [served(*draw(seed)) for seed in range(300)])
    replays += unfreed_after(lambda: [(coasted(seed), summed(seed)) for seed in range(40)])
    return replays, probe(allocating), probe(kernel)


def test_every_replay_frees_what_it_allocated_and_a_leak_would_show():
    assert in_another_process("leaks", NUMBA_NRT_STATS="1") == "(0, 0, 1)"


def test_whatever_makes_an_array_or_a_struct_is_marked():
    """The replays above may not grow every array, so this reads the source too."""
    trees = [ast.parse(path.read_text()) for path in Path(simulator.__file__).parent.rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]

    def marked(node, name):
        return any(getattr(mark, "id", "") == name for mark in node.decorator_list)

    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    structs = [node for node in nodes if isinstance(node, ast.ClassDef) and marked(node, "struct")]
    makers = {"zeros", *(node.name for node in structs)}
    makers |= {node.name for node in functions if marked(node, "allocating")} - {"grow"}
    unmarked = {
        function.name
        for function in functions
        for call in ast.walk(function)
        if isinstance(call, ast.Call) and getattr(call.func, "id", "") in makers
        if not marked(function, "allocating")
    }
    assert unmarked == {"new_fleet"}  # an entry point, which `entry` marks

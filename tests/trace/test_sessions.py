import numpy as np

from planner.trace.read import read_trace
from planner.trace.trace import NS

TURNS = b"""arrival_s,prompt_tokens,output_tokens,session_id,think_s
0,100,10,a,
1,200,10,b,5
9,300,10,a,2.5
4,150,10,a,1
5,50,10,,3
6,250,10,b,
"""


def links(trace):
    return trace.sessions.previous.tolist(), (trace.sessions.think_ns / NS).tolist()


def test_a_turn_with_a_pause_waits_for_its_sessions_turn_before():
    trace = read_trace(TURNS)
    assert trace.sessions.id.tolist() == [0, 1, 0, -1, 1, 0]
    assert links(trace) == ([-1, -1, 0, -1, -1, 2], [0, 0, 1, 0, 0, 2.5])


def test_taken_turns_wait_only_for_turns_taken_before_them():
    trace = read_trace(TURNS)
    assert links(trace.take(np.array([2, 5]))) == ([-1, 0], [0, 2.5])
    assert links(trace.take(np.array([5, 2, 0]))) == ([-1, -1, -1], [0, 0, 0])
    assert links(trace.take(np.array([0, 2, 0, 2]))) == ([-1, 0, -1, 2], [0, 1, 0, 1])

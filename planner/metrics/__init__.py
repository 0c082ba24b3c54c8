"""A replay's figures, defined as in `vllm bench serve` and timed from arrival.

Reported latencies describe the requests that completed. An SLO is judged on all of them: one that
was not served counts as infinitely slow.
"""

"""Prometheus: the replies of its range queries over vLLM or SGLang, and asking for them."""

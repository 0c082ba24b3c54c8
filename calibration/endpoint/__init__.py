"""Measures a running OpenAI-compatible server from outside."""

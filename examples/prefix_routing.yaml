# First run: servecast trace fetch mooncake-conversation --out examples
description: Prefix-aware routing raises the hit rate on the Mooncake trace.
trace: conversation_trace.jsonl
model: llama-3.1-8b
gpu: h100
replicas: 8
configurations:
  round-robin: {router: round-robin}
  least-loaded: {router: least-loaded}
  prefix-aware: {router: prefix-aware}

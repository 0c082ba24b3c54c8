description: A smaller token budget lowers the tail of ITL, and raises TTFT.
trace: ../traces/synthetic_chat.csv
model: llama-3.1-8b
gpu: h100
replicas: 3
configurations:
  budget-8192: {max-num-batched-tokens: 8192}
  budget-1024: {max-num-batched-tokens: 1024}
  budget-256: {max-num-batched-tokens: 256}

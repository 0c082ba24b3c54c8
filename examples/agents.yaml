description: Agent sessions on three GPUs, by router, and then with host memory.
trace: ../traces/synthetic_agent.csv
model: llama-3.1-8b
gpu: h100
replicas: 3
closed-loop: true
slo: [session.p90=2x]
configurations:
  round-robin: {}
  sglang-router: {router: approximate-prefix}
  llm-d-router: {router: weighted-prefix}
  sticky: {router: session-affinity}
  sticky-host: {router: session-affinity, kv-offloading-size: 200}

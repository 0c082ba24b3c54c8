trace: trace.csv
model: llama-3.1-8b
gpu: h100
slo: [ttft.p99=500ms]
configurations:
  today: {replicas: 2}
  small-steps: {replicas: 2, max-num-batched-tokens: 1024}
  next-year: {replicas: 3, rate-scale: 2}

description: Five engines' schedulers, each with its own defaults, on the same step costs.
trace: ../traces/synthetic_chat.csv
model: llama-3.1-8b
gpu: h100
replicas: 4
max-model-len: 16384
slo: [ttft.p99=500ms, tpot.p99=20ms]
configurations:
  vllm: {}
  sglang: {scheduler: sglang, max-tokens: 4096}
  trtllm: {scheduler: trtllm, max-tokens: 4096, enable-chunked-prefill: true}
  tgi: {scheduler: tgi, max-tokens: 4096}
  sarathi: {scheduler: sarathi}

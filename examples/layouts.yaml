description: One expert model on the same two nodes, in four layouts.
trace: ../traces/synthetic_chat.csv
model: deepseek-r1
gpu: b200
max-num-batched-tokens: 2048
slo: [ttft.p99=2s, tpot.p99=100ms]
configurations:
  tp: {replicas: 2, tp: 8}
  tp-ep: {replicas: 2, tp: 8, enable-expert-parallel: true}
  dp-ep: {replicas: 2, dp: 8, enable-expert-parallel: true}
  wide-ep: {dp: 16, enable-expert-parallel: true}

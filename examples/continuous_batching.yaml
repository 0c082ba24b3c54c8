description: Continuous batching gains much on a queue of mixed lengths, and little otherwise.
trace: ../traces/synthetic_chat.csv
model: llama-3.1-8b
gpu: h100
max-num-seqs: 32
configurations:
  dynamic: {scheduler: dynamic, rate-scale: 0.15}
  orca: {scheduler: orca, rate-scale: 0.15}
  static-equal: {scheduler: static, trace: equal_lengths.csv}
  orca-equal: {scheduler: orca, trace: equal_lengths.csv}
  dynamic-quiet: {scheduler: dynamic, window: "0:10s", rate-scale: 0.001}
  orca-quiet: {scheduler: orca, window: "0:10s", rate-scale: 0.001}

description: As traffic doubles, a cap on sequences holds ITL, and the queue takes the load.
trace: ../traces/synthetic_chat.csv
model: llama-3.1-8b
gpu: h100
replicas: 4
configurations:
  uncapped: {}
  uncapped-2x: {rate-scale: 2}
  capped: {max-num-seqs: 48}
  capped-2x: {max-num-seqs: 48, rate-scale: 2}

description: In the same memory, paging admits more requests than a reservation does.
trace: ../traces/synthetic_chat.csv
model: llama-3.1-8b
gpu: h100
replicas: 4
kv-cache-tokens: 100000
max-model-len: 16384
enable-prefix-caching: false
configurations:
  paged: {}
  max-tokens: {kv-allocation: max-tokens, max-tokens: 4096}
  max-model-len: {kv-allocation: max-model-len}

description: A separate prefill pool removes interference, and loses on a slow link.
trace: ../traces/synthetic_chat.csv
model: llama-3.1-8b
gpu: h100
enable-prefix-caching: false
configurations:
  together: {replicas: 4}
  apart: {prefill-replicas: 2, replicas: 2, kv-link-gb-s: 50}
  apart-slow-link: {prefill-replicas: 2, replicas: 2, kv-link-gb-s: 3}

services:
  chat:
    image: vllm/vllm-openai:v0.33.0
    command: Qwen/Qwen3-32B --tensor-parallel-size 2 --max-model-len 16384 --kv-cache-dtype fp8
    deploy:
      replicas: 3

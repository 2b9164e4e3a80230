# docker compose up -d
# docker compose exec web llm-server keys create admin --admin
# docs/deployment.md explains the rest.
name: llm-server

x-gateway: &gateway
  build: .
  restart: unless-stopped
  environment:
    LLM_SERVER_CONFIG: /etc/llm-server/compose.toml
    LLM_SERVER_REDIS_URL: redis://redis:6379/0
  volumes:
    # The folder and not the file: editors replace a file, and a mount would keep showing the old one.
    - ./deploy:/etc/llm-server:ro
    - files:/data/files
    - states:/data/states
  # Longer than server.drain_seconds.
  stop_grace_period: 70s

services:
  web:
    <<: *gateway
    command: [web, --port, "8000"]
    ports:
      - ${LLM_PUBLISH:-127.0.0.1:8000}:8000
    # Compose stops services in the reverse order, so requests that are draining still have a worker.
    depends_on: [worker]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8000/readyz", timeout=5)
      interval: 10s
      start_period: 10m

  worker:
    <<: *gateway
    command: [worker]
    depends_on:
      redis:
        condition: service_healthy
      llama:
        condition: service_started

  redis:
    image: valkey/valkey:9
    restart: unless-stopped
    command: >-
      valkey-server --port 6379 --protected-mode no --dir /data --save ""
      --appendonly yes --appendfsync everysec --maxmemory-policy noeviction
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD, valkey-cli, -p, "6379", -e, ping]
      interval: 2s
      retries: 60

  llama:
    image: ghcr.io/ggml-org/llama.cpp:server
    restart: unless-stopped
    # --ctx-size is shared out among the slots: 4 of 4,096 tokens.
    command: >-
      ${LLAMA_MODEL:---hf-repo Qwen/Qwen3-4B-GGUF:Q4_K_M}
      --host 0.0.0.0 --port 8080 --parallel 4 --ctx-size 16384
      --cache-ram 0 --slot-save-path /data/states --no-webui --embeddings --pooling mean
    environment:
      LLAMA_CACHE: /models
    volumes:
      - ${LLAMA_MODELS_DIR:-models}:/models
      - states:/data/states

volumes:
  files:
  models:
  redis:
  states:

# TOKENLOOM_API_KEY=... docker compose -f deploy/compose.yaml up --build
name: tokenloom

x-process: &process
  image: tokenloom:0.1.0
  pull_policy: never
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  volumes: ["keys:/keys:ro"]
  environment: &environment
    TOKENLOOM_KEY: /keys/cluster.key
    TOKENLOOM_LOG_FORMAT: json
  depends_on:
    keys: { condition: service_completed_successfully }
  healthcheck: &healthcheck
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9400/ready')"]
    interval: 10s
    start_period: 30m # a model may be downloading

x-worker: &worker
  <<: *process
  command:
    - worker
    - &model ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    - --connect=dns://router:30500
    - --probe=127.0.0.1:9400
  volumes: ["keys:/keys:ro", "models:/models"]
  environment:
    <<: *environment
    HF_TOKEN:
  restart: on-failure # one that was drained stays away
  stop_grace_period: 60s

x-cuda: &cuda
  image: tokenloom:0.1.0-cuda
  pull_policy: build
  build: { context: .., dockerfile: deploy/Dockerfile.cuda }
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

services:
  keys: # made on the first start, and kept
    image: tokenloom:0.1.0
    build: { context: .., dockerfile: deploy/Dockerfile }
    command: [keygen, /keys, --clients=0]
    volumes: ["keys:/keys"]

  router:
    <<: *process
    command: [router, "--listen=tcp://*:30400", "--handshake=tcp://*:30500", "--probe=127.0.0.1:9400"]

  frontend:
    <<: *process
    command: [frontend, "--router=tcp://router:30400", --host=0.0.0.0]
    environment:
      <<: *environment
      TOKENLOOM_API_KEY: &api-key ${TOKENLOOM_API_KEY:?set it to the key that HTTP clients are to send}
    ports: &ports ["127.0.0.1:8000:8000"]
    healthcheck: &http-healthcheck
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/ready')"]
    stop_grace_period: 40s

  worker: *worker

  gpu-worker: # one worker over all GPUs; add: --profile gpu ... --scale worker=0
    <<: [*cuda, *worker]
    profiles: [gpu]

  # Instead of all the above: up gpu-cluster. Compose would give every replica the same GPUs, so
  # this is one container, in which `serve` shares them out.
  gpu-cluster:
    <<: [*cuda, *process]
    profiles: [gpu-cluster]
    command: [serve, *model, --host=0.0.0.0]
    depends_on: {} # only HTTP leaves the container, so it needs no cluster key
    volumes: ["models:/models"]
    environment:
      HF_TOKEN:
      TOKENLOOM_API_KEY: *api-key
      TOKENLOOM_LOG_FORMAT: json
      TOKENLOOM_WORKERS: # default: as many as the model fits
    ports: *ports
    healthcheck: *http-healthcheck
    stop_grace_period: 60s

volumes:
  keys:
  models:

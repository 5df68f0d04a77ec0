# The four services on one machine. Run ./make-env first; see docs/operations/deploy.md.
name: pilothouse

x-container: &container
  image: pilothouse:local
  # The name is this machine's own, and must not be looked up in a registry.
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp, "/data:uid=10001,gid=10001"]
  volumes: ["./config:/config:ro"]

x-service: &service
  <<: *container
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, python3, -I, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://localhost:7480/readyz')"]
    interval: 5s
    timeout: 5s
    start_period: 60s

x-database: &database
  PILOTHOUSE_DATABASE_URL: postgresql://pilothouse@postgres/pilothouse
  # Outside the URL, where it would need escaping.
  PGPASSWORD: &password ${POSTGRES_PASSWORD:?run make-env}

x-worker: &worker
  PILOTHOUSE_SERVICE_KEY: ${PILOTHOUSE_SERVICE_KEY:?run make-env}
  OTEL_EXPORTER_OTLP_ENDPOINT:

x-stateful: &stateful
  <<: *service
  environment:
    <<: [*database, *worker]
    PILOTHOUSE_NATS_URL: nats://nats:4222
    PILOTHOUSE_API_KEY: ${PILOTHOUSE_API_KEY:?run make-env}
  networks: [default, storage]
  depends_on:
    migrate: { condition: service_completed_successfully }
    nats: { condition: service_healthy }

services:
  migrate:
    <<: *container
    # Once, for all five.
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command: [migrate, --config, /config/pilothouse.toml]
    environment: *database
    networks: [storage]
    depends_on:
      postgres: { condition: service_healthy }

  session:
    <<: *stateful
    command: [serve, session, --config, /config/pilothouse.toml, --data-dir, /data, --host, 0.0.0.0, --http-port, "7480"]
    ports:
      - 127.0.0.1:${PILOTHOUSE_PORT:-7400}:7400
      - 127.0.0.1:${PILOTHOUSE_HTTP_PORT:-7480}:7480

  judge:
    <<: *stateful
    command: [serve, judge, --config, /config/pilothouse.toml, --data-dir, /data, --host, 0.0.0.0, --http-port, "7480"]

  tools:
    <<: *service
    command:
      [serve, tools, --config, /config/pilothouse.toml, --data-dir, /data, --host, 0.0.0.0, --http-port, "7480", --workspace, /workspace]
    environment: *worker
    tmpfs: [/tmp]
    volumes: ["./config:/config:ro", "workspace:/workspace", "tools-data:/data"]
    # Compose stops in the reverse order, so each drains while those that it needs still answer.
    depends_on: [session, judge]

  runner:
    <<: *service
    command: [serve, runner, --config, /config/pilothouse.toml, --data-dir, /data, --host, 0.0.0.0, --http-port, "7480"]
    environment:
      <<: *worker
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
      OPENAI_MODEL:
    extra_hosts: ["host.docker.internal:host-gateway"]
    depends_on: [session, tools]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: pilothouse
      POSTGRES_PASSWORD: *password
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [storage]
    healthcheck:
      # Over TCP, since the server that creates the database answers on the socket and then stops.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, pilothouse]
      interval: 5s
      start_period: 60s

  nats:
    image: nats:2-alpine
    restart: unless-stopped
    command: [--jetstream, --store_dir, /data, --http_port, "8222"]
    volumes: ["nats:/data"]
    networks: [storage]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
      start_period: 60s

networks:
  # The runner and tools are not on it, so no command that a model writes reaches the database or the bus.
  storage:
    internal: true

volumes:
  postgres:
  nats:
  workspace:
  tools-data:

# Toolway on one machine. Its secrets and settings go in .env beside this file; see docs/deployment.md.
name: toolway

x-container: &container
  build: {context: .., dockerfile: deploy/Dockerfile}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-database: &database
  DATABASE_URL: postgres://toolway:${POSTGRES_PASSWORD:?put the output of `openssl rand -hex 24` in deploy/.env}@postgres/toolway

x-node: &node
  <<: *container
  # Replicas share their settings, but each needs an address of its own, and its host name resolves to one.
  entrypoint: [tini, --, sh, -c, 'TOOLWAY_INTERNAL_LISTEN="$$(uname -n):8081" exec toolway "$$@"', sh]
  env_file: [{path: .env, required: false}]
  environment:
    <<: *database
    REDIS_URL: redis://:${REDIS_PASSWORD:?put the output of `openssl rand -hex 24` in deploy/.env}@redis
    TOOLWAY_ADMIN_TOKEN: ${TOOLWAY_ADMIN_TOKEN:?put the output of `openssl rand -hex 24` in deploy/.env}
    TOOLWAY_MASTER_KEY: ${TOOLWAY_MASTER_KEY:?put the output of `openssl rand -base64 32` in deploy/.env}
    # Three quarters of /tmp, so that the child that fills it is ended before the others' writes fail.
    TOOLWAY_MAX_CHILDREN_DISK_BYTES: ${TOOLWAY_MAX_CHILDREN_DISK_BYTES:-1610612736}
    TOOLWAY_PUBLIC_URL: ${TOOLWAY_PUBLIC_URL:-http://127.0.0.1:${PUBLISHED_PORT:-8080}}
    TOOLWAY_TEMPLATES: /etc/toolway/templates.toml
  volumes: ["./templates.toml:/etc/toolway/templates.toml:ro"]
  # Installs and children's scratch folders. Programs are run from there, which Docker forbids by default.
  tmpfs: ["/tmp:exec,mode=1777,size=2g"]
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}
  healthcheck:
    # The image has no HTTP client.
    test:
      - CMD
      - bash
      - -c
      - exec 3<>/dev/tcp/127.0.0.1/8080 && printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3 && grep -q '^HTTP/1.. 200' <&3
    interval: 5s
    timeout: 3s
    start_period: 30s
  # Work gets 20 s, and closing sessions takes up to 15 s more.
  stop_grace_period: 40s
  restart: unless-stopped

services:
  api:
    <<: *node
    command: [serve, --role, api]
    ports: ["127.0.0.1:${PUBLISHED_PORT:-8080}:8080"]

  worker:
    <<: *node
    build: {context: .., dockerfile: deploy/Dockerfile, target: stdio}
    command: [serve, --role, worker]
    deploy: {replicas: 2}
    # A worker starts a stdio server only if it fits under this. The files in /tmp count too.
    mem_limit: 4g
    pids_limit: 16384

  migrate:
    <<: *container
    command: [migrate]
    environment: *database
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: toolway
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that sets up a new database answers on the socket and then stops.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=toolway]
      interval: 2s
      start_period: 60s
    restart: unless-stopped

  redis:
    image: redis:7
    # It holds nothing durable. It has a password because a template with an unguarded network can reach it.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      start_period: 10s
    restart: unless-stopped

volumes:
  postgres:

# Servers on one Docker host. Containers on the network `farstep` reach all of them as farstep:7070.
name: farstep

services:
  farstep:
    image: farstep
    pull_policy: never
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      FARSTEP_SERVE_TOKEN_FILE: /run/secrets/token
      FARSTEP_SERVE_DATA_DIR: /checkpoints
      FARSTEP_SERVE_RESERVE: 3GiB # The most that traffic takes.
      FARSTEP_SERVE_METRICS_LISTEN: 0.0.0.0:9070
      FARSTEP_SERVE_LOG_FORMAT: json
      FARSTEP_TOKEN_FILE: /run/secrets/token # For `farstep status` in the container.
    secrets: [token]
    volumes:
      - checkpoints:/checkpoints
    healthcheck:
      test: [CMD, farstep, status, --timeout=20]
      interval: 30s
      timeout: 30s
      start_period: 30s
    deploy:
      replicas: ${FARSTEP_REPLICAS:-2}
    # A server takes its budget from this limit, less the reserve. With equal limits, nothing is swapped.
    mem_limit: ${FARSTEP_MEMORY_LIMIT:-8g}
    memswap_limit: ${FARSTEP_MEMORY_LIMIT:-8g}
    ulimits:
      core: 0
      nofile: 524288
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

networks:
  default:
    name: farstep

volumes:
  checkpoints:

secrets:
  token:
    file: ${FARSTEP_TOKEN_FILE:?set it to the absolute path of a token, as deploy/README.md shows}

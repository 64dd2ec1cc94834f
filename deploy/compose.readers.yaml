# Adds a read-only token to compose.yaml.
services:
  farstep:
    environment:
      FARSTEP_SERVE_READ_TOKEN_FILE: /run/secrets/read-token
    secrets: [read-token]

secrets:
  read-token:
    file: ${FARSTEP_READ_TOKEN_FILE:?set it to the absolute path of a second token}

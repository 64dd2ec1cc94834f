# The server's image. From the repository's root: docker build -f deploy/Dockerfile -t farstep .
ARG BASE=debian:12-slim

FROM ${BASE} AS build
WORKDIR /src
COPY . .
RUN ./dev deb

FROM ${BASE}
# libucx0 and ibverbs-providers, for --ucx.
ARG EXTRA_PACKAGES=""
COPY --from=build /src/dist/ /tmp/dist/
# The user comes first, to have a fixed number. The package's token must not stay in an image.
RUN groupadd --gid 7070 farstep \
 && useradd --uid 7070 --gid 7070 --home-dir /nonexistent --shell /usr/sbin/nologin farstep \
 && apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      /tmp/dist/farstep-server_*.deb ${EXTRA_PACKAGES} \
 && install -d -o farstep -g farstep /checkpoints \
 && rm -rf /etc/farstep /tmp/dist /var/lib/apt/lists/*
USER 7070:7070
# On this address the server starts only with a token, mutual TLS or --insecure.
ENV FARSTEP_SERVE_LISTEN=0.0.0.0:7070
EXPOSE 7070
ENTRYPOINT ["farstep"]
CMD ["serve"]

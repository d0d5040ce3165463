# From the repository's root:
#   docker build -f deploy/Dockerfile -t toolway .
#   docker build -f deploy/Dockerfile -t toolway:stdio --target stdio .

# Every stage is on one Debian release, since programs are copied between them and need the same C library.
# This image has the C toolchain that aws-lc-rs needs.
FROM rust:1.95-trixie AS build
WORKDIR /src
COPY . .
# Without its default features the program cannot download Postgres, which only `toolway dev` does.
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/src/target,sharing=locked \
    cargo build --release --locked --no-default-features -p toolway \
    && cp target/release/toolway /toolway

FROM node:22-trixie-slim AS node

FROM python:3.13-slim-trixie AS uv
RUN pip install --no-cache-dir uv==0.13.15

FROM debian:trixie-slim AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 65532 toolway \
    && useradd --uid 65532 --gid 65532 --no-log-init --home-dir /nonexistent --shell /usr/sbin/nologin toolway
COPY LICENSE /usr/share/doc/toolway/
EXPOSE 8080 8081
# The orphans of a stdio server pass to process 1, and Toolway reaps only its own children.
ENTRYPOINT ["tini", "--", "toolway"]
CMD ["serve"]

# For workers that run stdio servers. All of it is under /usr, which a sandboxed child may read.
FROM base AS stdio
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libatomic1 libstdc++6 python3 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=node /usr/local/bin/node /usr/local/bin/
COPY --from=node /usr/local/lib/node_modules/npm /usr/local/lib/node_modules/npm
COPY --from=uv /usr/local/bin/uv /usr/local/bin/uvx /usr/local/bin/
# Running each fails the build where a library is missing.
RUN ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/local/bin/npm \
    && ln -s ../lib/node_modules/npm/bin/npx-cli.js /usr/local/bin/npx \
    && npx --version \
    && uvx --version
COPY --from=build /toolway /usr/local/bin/
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532

FROM base AS minimal
COPY --from=build /toolway /usr/local/bin/
USER 65532:65532

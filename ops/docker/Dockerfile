# From the root of the source tree: docker build -f ops/docker/Dockerfile -t tidepost .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked --package tidepost \
    && cp target/release/tidepost /tidepost

FROM debian:bookworm-slim
# For https:// URLs: a cluster's role log, and commands with --url.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes its owner and mode from this directory.
RUN groupadd --gid 10001 tidepost \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/tidepost --no-create-home --shell /usr/sbin/nologin tidepost \
    && install -d -o 10001 -g 10001 -m 0700 /var/lib/tidepost
COPY --from=build /tidepost /usr/local/bin/tidepost

USER 10001:10001
ENV TIDEPOST_DIR=/var/lib/tidepost
VOLUME /var/lib/tidepost
# Links and metrics. The API stays on the container's loopback.
EXPOSE 7400 7402
HEALTHCHECK --interval=10s --timeout=5s --start-period=2m CMD ["tidepost", "health"]
ENTRYPOINT ["tidepost"]
CMD ["serve"]

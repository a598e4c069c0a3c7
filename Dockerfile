# One image holds the operator, the agent and the `crossdock` command.
FROM docker.io/library/rust:1.95-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked --package crossdock-cli --package crossdock-operator \
    && mkdir /out && cp target/release/crossdock target/release/crossdock-operator /out/

FROM docker.io/library/debian:bookworm-slim
LABEL org.opencontainers.image.title="Crossdock" org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /out/ /usr/local/bin/
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
CMD ["crossdock", "run", "-n", "2"]

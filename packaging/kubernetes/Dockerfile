# From the project's root: podman build -f packaging/kubernetes/Dockerfile -t REGISTRY/iofair:0.2.0 .
FROM docker.io/library/rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /usr/local

FROM docker.io/library/debian:bookworm-slim
COPY --from=build /usr/local/bin/iofair /usr/local/bin/iofair
ENTRYPOINT ["iofair"]

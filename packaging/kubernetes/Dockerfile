# From the project's root: docker build -f packaging/kubernetes/Dockerfile -t REGISTRY/iofair .
FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /usr/local

FROM debian:bookworm-slim
COPY --from=build /usr/local/bin/iofair /usr/local/bin/iofair
ENTRYPOINT ["iofair"]

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package capve

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/release/capve /capve
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["/capve"]

# An image of one example: docker build --build-arg OPERATOR=webpage --tag webpage .
# It holds the program, its C libraries, the time zones and the CA roots.
FROM rust:1.95-bookworm AS build
ARG OPERATOR=mirror
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package "$OPERATOR" \
 && install -D "target/release/$OPERATOR" /image/operator \
 && cp --parents --dereference $(ldd /image/operator | grep -o '/[^ ]*') /image \
 && cp --parents --recursive /usr/share/zoneinfo /etc/ssl/certs/ca-certificates.crt /image

FROM scratch
COPY --from=build /image /
USER 65532:65532
ENTRYPOINT ["/operator"]

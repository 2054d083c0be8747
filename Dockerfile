# An image of one example: docker build --build-arg OPERATOR=webpage --tag webpage .
# The tests do not build it, so it is untried. It holds the program, its C libraries and the time zones.
FROM rust:1.95-bookworm AS build
ARG OPERATOR=mirror
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package "$OPERATOR" \
 && install -D "target/release/$OPERATOR" /image/operator \
 && cp --parents --dereference $(ldd /image/operator | grep -o '/[^ ]*') /image \
 && cp --parents --recursive /usr/share/zoneinfo /image

FROM scratch
COPY --from=build /image /
USER 65532:65532
ENTRYPOINT ["/operator"]

# The image holds the program, its C libraries, the time zones and the CA roots.
# reconcilia must come from a git URL or from inside this folder, since the build sees nothing else.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release \
 && install -D "target/release/{{project-name}}" /image/operator \
 && cp --parents --dereference $(ldd /image/operator | grep -o '/[^ ]*') /image \
 && cp --parents --recursive /usr/share/zoneinfo /etc/ssl/certs/ca-certificates.crt /image

FROM scratch
COPY --from=build /image /
USER 65532:65532
ENTRYPOINT ["/operator"]

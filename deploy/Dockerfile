ARG BUILD_IMAGE=rust:1.100-trixie
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian13:nonroot

FROM ${BUILD_IMAGE} AS build
ARG BUILD_FLAGS="--release --package tidemill"
WORKDIR /source
COPY . .
RUN cargo build --locked $BUILD_FLAGS \
    && mkdir -p /out/bin /out/empty /out/data/security \
    && cp target/*/tidemill /out/bin/ \
    && rm -r target

FROM ${RUNTIME_IMAGE}
COPY --from=build /out/bin/ /usr/local/bin/
# A new volume takes its owner from the directory that it is mounted on.
COPY --from=build --chown=65532:65532 /out/data /data
COPY --from=build --chown=65532:65532 /out/empty /run/tidemill
USER 65532:65532
ENV TIDEMILL_DATA_DIR=/data
ENTRYPOINT ["tidemill"]
CMD ["--help"]

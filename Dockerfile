# Builds the installer image from source, for the platform that docker is asked for.
ARG BUILDER=docker.io/library/rust:1.95-bookworm
FROM ${BUILDER} AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
# zig links the library against an old glibc, so that it loads in any job's image.
RUN python3 -m venv /tools && /tools/bin/pip install cargo-zigbuild==0.24.0 ziglang==0.15.2 wheel==0.48.0
COPY . /source
RUN PATH="/tools/bin:$PATH" /source/packaging/release --arch "$(uname -m)" --out /dist && mv /dist/image/* /image

FROM scratch
COPY --from=build /image/ /
USER 65534:65534
ENTRYPOINT ["/braid-installer"]

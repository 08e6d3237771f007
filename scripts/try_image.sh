#!/bin/bash
# Builds the Dockerfile on a stand-in for its base, and runs `easyr1 doctor` and two steps of the default command in it.
# The stand-in is Debian with vLLM's CUDA wheel, so this needs no Docker daemon, image registry or GPU.
# It needs root, buildah, debootstrap, and 45 GB under TMPDIR, all of which it gives back.
#
#   DEBIAN_MIRROR      where debootstrap gets Debian, if not from its default
#   SSL_CERT_FILE      certificates to trust inside, in place of Debian's
#   UV_DEFAULT_INDEX, PIP_INDEX_URL, HF_ENDPOINT and HF_HUB_* are passed on. buildah passes on the proxy variables.
set -euo pipefail
cd "$(dirname "$0")/.."

version=$(sed -n 's/^ARG VLLM_VERSION=//p' Dockerfile)
work=$(mktemp --directory)
trap 'rm -rf --one-file-system "$work"' EXIT
export TMPDIR=$work BUILDAH_ISOLATION=chroot

# A store of its own, so that the stand-in can take the real base's name and the Dockerfile is built unchanged.
buildah() { command buildah --root "$work/store" --runroot "$work/run" --storage-driver vfs "$@"; }

echo "== The stand-in for vllm/vllm-openai:v$version"
base=$(buildah from scratch)
root=$(buildah mount "$base")
debootstrap --variant=minbase --include=ca-certificates,g++,python3-dev,python3-pip bookworm "$root" \
    ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >/dev/null
rm "$root"/usr/lib/python3*/EXTERNALLY-MANAGED # as in the real base, packages go into the system's Python
if [ -n "${SSL_CERT_FILE:-}" ]; then
    cp "$SSL_CERT_FILE" "$root/etc/ssl/host.pem"
    for name in SSL_CERT_FILE PIP_CERT REQUESTS_CA_BUNDLE; do
        buildah config --env "$name=/etc/ssl/host.pem" "$base"
    done
fi
for name in $(compgen -e | grep -E '^(UV_DEFAULT_INDEX|PIP_INDEX_URL|HF_ENDPOINT|HF_HUB_.*|OMP_NUM_THREADS)$'); do
    buildah config --env "$name=${!name}" "$base"
done
buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin --entrypoint '["vllm", "serve"]' "$base"
buildah run "$base" -- pip install --quiet --no-cache-dir --root-user-action ignore uv
buildah run "$base" -- uv pip install --quiet --system --no-cache "vllm==$version"
buildah commit --quiet --rm "$base" "docker.io/vllm/vllm-openai:v$version"

echo "== The image"
buildah build --pull-never --format docker --tag easyr1 .
buildah rmi "docker.io/vllm/vllm-openai:v$version"
container=$(buildah from --pull-never easyr1)

# `buildah run` applies neither the entrypoint nor the default command, so read them from the image.
configured() { buildah inspect --type image --format "{{range .OCIv1.Config.$1}}{{println .}}{{end}}" easyr1 | grep .; }
mapfile -t entrypoint < <(configured Entrypoint)
mapfile -t default_command < <(configured Cmd)
inside() { echo "== ${entrypoint[*]} $*" && buildah run --env TINI_SUBREAPER=1 "$container" -- "${entrypoint[@]}" "$@"; }

inside python3 -c "import fla, s3fs, vllm; print('vLLM', vllm.__version__)"
status=0
inside easyr1 doctor || status=1
inside "${default_command[@]}" trainer.max_steps=2 data.val_files=null || status=1
exit $status

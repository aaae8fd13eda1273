#!/usr/bin/env bash
# Writes the Ruby stubs under the given folder (default: the gem). .ci/install-ruby has the tools.
#
# Stubs from protoc 3.21, which Debian has, do not load on google-protobuf 4. Those from a newer
# protoc load on both.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=${1:-$root/clients/ruby_stubs/lib}
protoc=${PROTOC:-/opt/denoised-protoc/bin/protoc}

if ! command -v "$protoc" >/dev/null || ! plugin=$(command -v grpc_ruby_plugin); then
  echo "error: this needs protoc 35 and grpc_ruby_plugin; run .ci/install-ruby, or set PROTOC" >&2
  exit 1
fi
mkdir -p "$out"
"$protoc" --proto_path="$root/protos" --plugin=protoc-gen-grpc="$plugin" \
  --ruby_out="$out" --grpc_out="$out" "$root"/protos/denoised/v1/*.proto

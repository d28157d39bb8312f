#!/usr/bin/env bash
# Installs what tests/clients needs on Debian, as root. A second run does only what is missing.
#
# Java's gRPC, protoc, a JDK and Node come from the system's packages. The rest goes under target/.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD
cache=$root/target/clients
mkdir -p "$cache"

system_packages() {
  local wanted=(protobuf-compiler protobuf-compiler-grpc-java-plugin libgrpc-java libprotobuf-java
    libguava-java libnetty-java libperfmark-java libgeronimo-annotation-1.3-spec-java)
  command -v javac > /dev/null || wanted+=(default-jdk-headless)
  command -v npm > /dev/null || wanted+=(npm)
  command -v curl > /dev/null || wanted+=(curl)
  dpkg --status "${wanted[@]}" &> /dev/null && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends -o DPkg::Lock::Timeout=600 \
    "${wanted[@]}" > /dev/null
}

# Debian 12's gRPC for Go predates `grpc.NewClient`, so Debian 13's is unpacked, leaving the system alone.
go_libraries() (
  cd "$1"
  mkdir -p apt/lists/partial
  local mirror
  # shellcheck disable=SC2016  # apt fills it in.
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | sed -n '\|/debian/$|p')
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror%%$'\n'*} trixie main" \
    > apt/sources.list
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$1/apt/sources.list" -o Dir::Etc::SourceParts=/dev/null
    -o "Dir::State::Lists=$1/apt/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$1/apt")
  "${apt[@]}" update --error-on=any
  "${apt[@]}" download protoc-gen-go protoc-gen-go-grpc golang-google-{grpc,protobuf,genproto}-dev \
    golang-golang-x-{net,sys,text}-dev golang-github-golang-protobuf-1-5-dev
  for package in *.deb; do dpkg-deb --extract "$package" .; done
  rm -r apt ./*.deb
)

node_packages() {
  cp examples/clients/node/package{,-lock}.json "$1"
  npm ci --prefix "$1" --silent --ignore-scripts --no-audit --no-fund
}

# kserve needs older releases of pandas and psutil than the other tests have.
kserve() {
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check --no-compile kserve==0.21.0
}

# Fills $cache/STEP by running STEP, unless that was done with the same code and the same FILES.
once() {
  local step=$1 stamp
  stamp=$({ declare -f "$step"; cat /dev/null "${@:2}"; } | sha256sum)
  [ "$(cat "$cache/$step/installed" 2> /dev/null)" = "$stamp" ] && return
  rm -rf "${cache:?}/$step"
  mkdir "$cache/$step"
  "$step" "$cache/$step"
  echo "$stamp" > "$cache/$step/installed"
}

system_packages
once go_libraries
once node_packages examples/clients/node/package-lock.json
once kserve

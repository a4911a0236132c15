#!/bin/bash
# Installs what is needed on Debian or Ubuntu, and runs the demo, the tests or the benchmark.
set -euo pipefail
cd "$(dirname "$0")"

usage() {
  cat >&2 <<'TEXT'
./x demo          a publisher and three subscribers, on sockets
./x demo --rdma   the same on Soft-RoCE, in four virtual machines
./x test          lints, each feature set, and every test
./x test ARGS     only `cargo test ARGS`, with the lab: ./x test --test lab delivery
./x bench [ARGS]  Fabricast beside its peers, in about 70 minutes; see --help
./x wide [WORD]   time each feature through each interface, at odd sizes
./x soak [ARGS]   every feature under random faults, for 30 minutes; see --help
./x hardware HERE THERE [LOGIN]   test and measure two real hosts, by their RDMA addresses
./x fuzz TARGET [SECONDS]   feed a parser or a node arbitrary bytes, for 20 minutes
./x sim SEED      replay one run of the simulator, with all that happens
./x sim FIRST N   run N seeds

LAB_KERNEL=6.1 boots the lab's hosts on that series.
TEXT
  exit 2
}

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")

step() { printf '\n== %s\n' "$*" >&2; }

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

update_lists() {
  [ -n "${lists_are_fresh:-}" ] || as_root apt-get update -qq || return
  lists_are_fresh=1
}

install() {
  local package missing=()
  for package; do
    dpkg-query -Wf '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} = 0 ] && return
  step "installing ${missing[*]}"
  update_lists &&
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${missing[@]}" >/dev/null
}

# rdma-sys needs libclang 15 or older. With a newer one, its fork serves.
choose_binding() {
  install build-essential pkg-config libclang-dev libibverbs-dev librdmacm-dev cmake
  local version
  version=$(dpkg-query -Wf '${Version}' libclang-dev | sed -E 's/^[0-9]+://; s/[^0-9].*//')
  export LIBCLANG_PATH=/usr/lib/llvm-$version/lib
  if [ "$version" -le 15 ]; then binding=rdma; else binding=rdma-dlopen; fi
  features=(--no-default-features --features "$binding")
}

can_isolate() { install iproute2 && integration/isolate true; }

prepare_lab() {
  local series=${LAB_KERNEL:-6.12}
  [ "$(uname -m)" = x86_64 ] && [ -c /dev/net/tun ] && can_isolate &&
    install qemu-system-x86 busybox-static cpio kmod xz-utils zstd nftables ibverbs-providers \
      ibverbs-utils rdmacm-utils perftest &&
    { [ -d "$target/lab/$series" ] || update_lists; } &&
    integration/lab/prepare "$target/lab/$series" "$series"
}

# The daemons are unpacked, not installed, because installing would start them.
prepare_tools() {
  local folder=$target/tools packages=(opensm prometheus)
  install ibsim-utils infiniband-diags libibumad3 tcpdump tmux
  [ -x "$folder/usr/sbin/opensm" ] && [ -x "$folder/usr/bin/promtool" ] && [ -e "$folder/libraries" ] || {
    update_lists
    if apt-cache show promtool 2>/dev/null | grep -q .; then packages=(opensm promtool); fi
    mkdir -p "$folder"
    (cd "$folder" && apt-get download -qq -o APT::Sandbox::User=root "${packages[@]}" &&
      for package in ./*.deb; do dpkg-deb -x "$package" .; done)
    apt-cache depends opensm | awk '$1 == "Depends:" && $2 ~ /^lib/ { print $2 }' >"$folder/libraries"
  }
  # shellcheck disable=SC2046
  install $(<"$folder/libraries")
  export PATH=$PATH:$folder/usr/sbin:$folder/usr/bin
}

no_lab() {
  printf '\n%s\n' '!!! THE LAB CANNOT RUN HERE, SO NOTHING RUNS ON RDMA. !!!' \
    'It needs x86-64, /dev/net/tun, network namespaces, QEMU and a kernel package.' >&2
}

# The fork is for newer toolchains, so it is checked under one. That libclang is unpacked, not
# installed, because builds outside this script would pick it up and then fail on rdma-sys.
check_under_libclang_19() {
  local folder=$target/libclang-19
  if [ ! -d "$folder/usr" ]; then
    update_lists
    apt-cache show libclang1-19 >/dev/null 2>&1 || { echo "libclang 19 is not packaged here" >&2; return; }
    mkdir -p "$folder"
    (cd "$folder" && apt-get download -qq -o APT::Sandbox::User=root libclang1-19 && dpkg-deb -x ./*.deb .)
  fi
  install libllvm19 libclang-common-19-dev
  LIBCLANG_PATH=$(dirname "$(find "$folder" -type f -name 'libclang-19.so*')") \
    BINDGEN_EXTRA_CLANG_ARGS="-isystem /usr/lib/llvm-19/lib/clang/19/include" \
    cargo clippy --workspace --no-default-features --features rdma-dlopen -- -D warnings
}

lint() {
  step "clippy, with $binding"
  cargo clippy --locked --workspace --all-targets "${features[@]}" -- -D warnings
  step "sockets alone"
  cargo clippy --workspace --no-default-features -- -D warnings
  for feature in '' metrics prometheus; do
    cargo check -p fabricast --no-default-features --features "$feature"
  done
  if [ "$binding" = rdma ]; then
    step "rdma-dlopen under libclang 19"
    check_under_libclang_19
  fi
}

build_cost() { cargo build --release --workspace --bin cost "${features[@]}"; }

# Nothing here depends on time, so it gets only what the other tests leave of the processors.
use_spare_time() {
  renice -n 19 -p $BASHPID >/dev/null
  step "instruction counts"
  build_cost
  cargo test --workspace --test cost "${features[@]}" -- "$@"
  lint
}

run_tests() {
  local selection=("$@") harness=() has_lab= spare= status=0
  choose_binding
  [ $# -gt 0 ] || cargo fmt --all --check
  step "the lab"
  if prepare_lab; then
    prepare_tools
    has_lab=1 harness=(--include-ignored)
    export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER=$PWD/integration/isolate
  else
    no_lab
    [ -z "${CI:-}" ] || exit 1
  fi
  step "tests"
  install valgrind
  # The test of licences reads every manifest, and has no network.
  cargo fetch --locked --target host-tuple
  # Naming a test gives the programs the features of tests, so that nothing is compiled twice.
  cargo build --workspace --bins --test cost "${features[@]}"
  if [ $# = 0 ]; then
    cargo test --workspace --no-run "${features[@]}"
    use_spare_time "${harness[@]}" &>"$target/spare.log" &
    spare=$!
  elif [[ " $* " == *" cost "* ]]; then
    build_cost
  fi
  [[ " $* " == *" -- "* ]] || selection+=(--)
  cargo test --workspace --no-fail-fast "${features[@]}" "${selection[@]}" "${harness[@]}" || status=$?
  if [ -n "$spare" ]; then
    wait $spare || status=$?
    cat "$target/spare.log"
  fi
  [ -n "$has_lab" ] || no_lab
  return $status
}

demo() {
  local isolate=()
  case "$*" in
    '') install build-essential; features=(--no-default-features) ;;
    --rdma) choose_binding; prepare_lab || { no_lab; exit 1; }; isolate=(integration/isolate) ;;
    *) usage ;;
  esac
  cargo build --release -p fabricast-integration --bin demo --bin traffic "${features[@]}"
  "${isolate[@]}" "$target/release/demo" "$@"
}

bench() {
  choose_binding
  prepare_lab || { no_lab; exit 1; }
  install valgrind ucx-utils libbsd-dev uuid-dev libzmq3-dev python3-venv
  [ -e "$target/release/nats-server" ] || update_lists
  integration/peers/build "$target"
  cargo build --release --workspace --bin fabricast --bin bench --bin floor --bin cost --bin topics "${features[@]}"
  integration/isolate "$target/release/bench" "$@"
}

wide() {
  install build-essential iproute2
  cargo build --release --workspace --no-default-features --bin fabricast --bin wide
  integration/isolate "$target/release/wide" "$@"
}

soak() {
  choose_binding
  prepare_lab || { no_lab; exit 1; }
  cargo build --release --workspace --bin fabricast --bin soak "${features[@]}"
  integration/isolate "$target/release/soak" "$@"
}

hardware() {
  [ $# = 2 ] || [ $# = 3 ] || usage
  choose_binding
  install jq openssh-client ibverbs-providers ibverbs-utils perftest
  cargo build --release --workspace --bin fabricast "${features[@]}"
  cp "$(cargo test --workspace --no-run --test conformance "${features[@]}" --message-format json |
    jq -r 'select(.target.name == "conformance") | .executable')" "$target/release/conformance"
  integration/hardware "$target/release" "$@" | tee "$target/hardware-report.md"
}

fuzz() {
  local folder=$target/fuzz
  [ $# -gt 0 ] || usage
  install build-essential
  [ -x "$target/tools/bin/cargo-fuzz" ] || cargo install --locked cargo-fuzz --root "$target/tools"
  cargo run -q -p fabricast-integration --no-default-features --bin samples -- "$folder/corpus"
  TARGET=$1 PATH=$PATH:$target/tools/bin cargo fuzz run --fuzz-dir integration/fuzz --target-dir "$folder" \
    --sanitizer none --codegen-units 16 fuzz "$folder/corpus/$1" -- \
    -max_total_time="${2:-1200}" -timeout=20 -artifact_prefix="$folder/$1-"
}

simulate() {
  install build-essential
  cargo run -q -p fabricast-integration --no-default-features --bin sim -- "$@"
}

case ${1:-} in
  bench) shift; bench "$@" ;;
  demo) shift; demo "$@" ;;
  fuzz) shift; fuzz "$@" ;;
  hardware) shift; hardware "$@" ;;
  soak) shift; soak "$@" ;;
  wide) shift; wide "$@" ;;
  sim) shift; simulate "$@" ;;
  test) shift; run_tests "$@" ;;
  *) usage ;;
esac

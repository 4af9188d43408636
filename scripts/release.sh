# shellcheck shell=bash
# Source this from the repository's root. It takes the release that today's code must stay
# compatible with from the repository's history, builds it, and runs its program against another.
release_commit=59c87ac
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
release_source=$target/release-$release_commit

unpack_release() {
  [[ ! -d $release_source ]] || return 0
  git cat-file -e "$release_commit^{commit}" ||
    { echo "this clone lacks commit $release_commit; run \"git fetch --unshallow\"" >&2; return 1; }
  local draft
  mkdir -p "$target"
  draft=$(mktemp -d "$release_source.XXXXXX")
  git archive "$release_commit" | tar -x --no-same-owner -C "$draft"
  # With today's version, Cargo would take the one's artifacts for the other's in a shared folder.
  sed -i "s/^version = \"\(.*\)\"/version = \"\1+$release_commit\"/" "$draft/Cargo.toml"
  sed -i "/^name = \"petasos/{n;s/\"$/+$release_commit\"/}" "$draft/Cargo.lock"
  mv -T "$draft" "$release_source"
}

# Builds `petasos` and `blobstore` into the folder $release_programs.
release_programs=$release_source/target/debug
build_release() {
  unpack_release
  # With an example, the dependencies get the features that they have under `cargo test`, and so
  # are built already.
  CARGO_BUILD_BUILD_DIR=$target cargo build --quiet --locked --manifest-path "$release_source/Cargo.toml" \
    --target-dir "$release_source/target" --workspace --bin petasos --bin blobstore --example hello
  "$release_programs/petasos" --version | grep -F "+$release_commit"
}

# exchange SERVER CLIENT SCHEME SIZES [OPTION...]: the `petasos` program CLIENT makes verified calls,
# atomics, pulls and pushes to the program SERVER. Both get the options.
exchange() (
  local server=$1 client=$2 scheme=$3 sizes=$4 options=("${@:5}") folder pid test
  folder=$(mktemp -d)
  "$server" serve "$scheme://" --addr-file "$folder/addr" "${options[@]}" >/dev/null &
  pid=$!
  trap 'kill $pid 2>/dev/null || true; rm -rf "$folder"' EXIT
  for test in "rate --size 8..128KiB" atomic {pull,push}" --size $sizes --memory "{pool,heap}; do
    # shellcheck disable=SC2086
    "$client" perf $test "@$folder/addr" --count 2 --verify --json --timeout 2m "${options[@]}" |
      grep -cF "\"transport\":\"$scheme\"" >/dev/null ||
      { echo "perf $test failed on $scheme, from $client to $server" >&2; exit 1; }
  done
  kill $pid
  wait $pid
)

# shellcheck shell=bash
# Source this from the repository's root. It takes the release that today's code must stay
# compatible with from the repository's history, and builds it.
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

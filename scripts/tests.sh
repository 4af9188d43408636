# shellcheck shell=bash
# Source this from the repository's root. It builds the tests of the whole workspace, which a
# `cargo test` before has done already, and helps to run them without Cargo.
built=$(cargo test --workspace --locked --no-run --message-format json-render-diagnostics)

# executable KIND PATTERN: the path of a `lib`'s tests, of a `test` or of a `bin`.
executable() { grep "\"kind\":\[\"$1\"\]" <<<"$built" | grep -oP "\"executable\":\"\K[^\"]*/$2(?=\")"; }

# check BINARY FILTER... [--skip FILTER]...: runs those tests, ignored or not, under the command in
# $under if there is one. Each filter must match some.
check() {
  local filter output tests
  tests=$("$1" --list)
  for filter in "${@:2}"; do
    [[ $filter = --skip || $tests = *"$filter"* ]] || { echo "no test matches $filter"; return 1; }
  done
  # shellcheck disable=SC2086
  output=$(${under:-} "$@" --include-ignored 2>&1) || { echo "$output"; return 1; }
  echo "${1##*/} $2...: $(grep '^test result' <<<"$output")"
}

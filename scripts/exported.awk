# Reads what cargo-public-api lists for petasos and then for the crates beneath it. Prints the items
# that petasos exports, one a line, in a form that does not say which crate or module defines them.

# Whether the text names a type or trait of this workspace that petasos does not export.
function names_internals(text) {
  for (; match(text, /@[A-Za-z0-9_]+/); text = substr(text, RSTART + RLENGTH))
    if (!(substr(text, RSTART + 1, RLENGTH - 1) in exported)) return 1
  return 0
}

function show(text) {
  gsub(/@/, "", text)
  print text
}

/^pub mod petasos_/ { beneath = 1 }
/^pub mod / { next }
/^pub use petasos::/ { sub(/^pub use petasos::/, ""); exported[$0]; reexported[$0]; next }

{
  # `@Name` stands for any path to an item of this workspace. The public modules of petasos remain.
  if (!beneath && match($0, /^pub [a-z ]*petasos::[a-z_]+::/)) module = substr($0, RSTART, RLENGTH)
  else module = ""
  sub(/.*petasos::/, "", module)
  gsub(/petasos[a-z_]*::([a-z0-9_]+::)*/, "@")
  sub(/@/, "@" module)
  # Private fields are no part of the API, nor is the supertrait that seals a trait.
  sub(/\(_(, _)*\)$/, "")
  if (/^pub trait /) gsub(/ \+ @[A-Za-z]+(<[^>]*>)?/, "")
}

# An item at the top of a module. Its fields, variants and impl blocks follow it.
/pub (struct|enum|union|trait) @/ || /^pub ([a-z]+ )*fn @[a-z]/ ||
/^pub type @[A-Za-z0-9]+(<[^>]*>)? = / || /^pub (const|static) @[A-Z0-9_]+: / {
  match($0, /@[A-Za-z0-9_]+/)
  name = substr($0, RSTART + 1, RLENGTH - 1)
  if (!beneath) exported[name]
  count++
  wanted[count] = !beneath || name in reexported
  header[count] = ""
  line[count] = $0
  next
}

{
  count++
  wanted[count] = wanted[count - 1]
  header[count] = /^(unsafe )?impl/ ? $0 : header[count - 1]
  line[count] = $0
}

END {
  for (at = 1; at <= count; at++) {
    block = header[at]
    $0 = line[at]
    if (!wanted[at] || names_internals(block)) continue
    # Nobody can rely on a missing trait, and Petasos does not promise the others.
    if (block ~ /( !|::(Drop|Freeze|StructuralPartialEq|UnsafeUnpin|(Ref)?UnwindSafe) for )/) continue
    # The blanket impl of a sealed trait says nothing of which types have it.
    if (block ~ /^impl<B: .* for B$/) continue
    if (block == "") show($0)
    else if (block ~ / for /) {
      # The trait settles the signatures of its methods.
      if ($0 == block) show($0)
      else if (/^pub type /) show(block " { " $0 " }")
    } else if ($0 != block) {
      match($0, /@[A-Za-z0-9]+(<[^>]*>)?/)
      self = substr($0, RSTART, RLENGTH)
      gsub(/Self/, self)
      show(block " { " $0 " }")
    }
  }
}

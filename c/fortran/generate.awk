# Makes the Fortran module from the header: awk -f generate.awk petasos.h >petasos.f90
BEGIN {
  split("bool logical(c_bool) float real(c_float) double real(c_double) int integer(c_int) " \
        "size_t integer(c_size_t) ptrdiff_t integer(c_ptrdiff_t) " \
        "petasos_status integer(petasos_status) petasos_access integer(petasos_access) " \
        "petasos_handler type(c_funptr) petasos_deferred_handler type(c_funptr) " \
        "petasos_prepare type(c_funptr) petasos_dialect integer(petasos_dialect)", pairs)
  for (i = 1; i in pairs; i += 2) types[pairs[i]] = pairs[i + 1]
  for (bits = 8; bits <= 64; bits *= 2)
    types["int" bits "_t"] = types["uint" bits "_t"] = "integer(c_int" bits "_t)"

  print "! Petasos for Fortran 2018, generated from petasos.h, which documents each function."
  print "! Compile this file with your program, and link with libpetasos."
  print "!"
  print "! An object, and any other pointer, is a type(c_ptr). Text that you pass ends with a zero, which"
  print "! petasos_c_string adds; petasos_f_string copies text that you get. Unsigned integers are signed."
  print "module petasos"
  print "  use, intrinsic :: iso_c_binding"
  print "  implicit none\n"
  print "  integer, parameter :: petasos_status = c_int32_t, petasos_access = c_int32_t"
  print "  integer, parameter :: petasos_dialect = c_int32_t"
}

/^#define PETASOS_/ && NF == 3 {
  kind = $2 ~ /TIMEOUT$/ ? "c_int64_t" : $2 ~ /SIZE$/ ? "c_size_t" : "c_int32_t"
  print "  integer(" kind "), parameter :: " $2 " = " $3
}

/^(petasos_status|bool|const char) \*?petasos_/, /;$/ {
  prototype = prototype $0
  if (/;$/) {
    if (!functions++) print "\n  interface"
    declare(prototype)
    prototype = ""
  }
}

function declare(prototype,    parts, parameters, count, i, name, names, lines) {
  split(prototype, parts, /[()]/)
  count = parts[2] == "void" ? 0 : split(parts[2], parameters, /, */)
  name = last_word(parts[1])
  for (i = 1; i <= count; i++) {
    names = names (i > 1 ? ", " : "") last_word(parameters[i])
    lines = lines "      " dummy(parameters[i], name) "\n"
  }
  print "    function " name "(" names ") bind(c)\n      import"
  printf "%s", lines
  print "      " (parts[1] ~ /\*/ ? "type(c_ptr)" : types[base(parts[1])]) " :: " name
  print "    end function"
}

function last_word(text) {
  sub(/.*[ *]/, "", text)
  return text
}

function base(text) {
  sub(/^const /, "", text)
  sub(/ .*/, "", text)
  return text
}

function dummy(text, owner,    name, type, stars, is_const) {
  name = last_word(text)
  type = base(text)
  is_const = text ~ /^const /
  if (text ~ /\*const \*/) return "type(c_ptr), intent(in) :: " name "(*)"
  stars = gsub(/\*/, "", text)
  if (stars == 2) return "type(c_ptr), intent(out) :: " name
  if (stars == 0) return types[type] ", value :: " name
  # One that is left out is a null pointer.
  if (owner == "petasos_engine_new" && type == "char")
    return "character(kind=c_char), intent(in), optional :: " name "(*)"
  if (type == "char")
    return "character(kind=c_char), intent(" (is_const ? "in" : "out") ") :: " name "(*)"
  if (!(type in types)) return "type(c_ptr), value :: " name
  return types[type] (is_const ? ", intent(in) :: " name "(*)" : ", intent(out) :: " name)
}

END {
  print "  end interface\n\ncontains\n"
  print "  ! The text without its trailing blanks, and with a zero."
  print "  pure function petasos_c_string(text) result(terminated)"
  print "    character(*), intent(in) :: text"
  print "    character(len_trim(text) + 1, c_char) :: terminated"
  print "    terminated = trim(text)//c_null_char"
  print "  end function\n"
  print "  ! A copy of the text at a pointer, up to its zero. That of a null pointer is empty."
  print "  function petasos_f_string(start) result(text)"
  print "    type(c_ptr), intent(in) :: start"
  print "    character(:), allocatable :: text"
  print "    character(kind=c_char), pointer :: letters(:)"
  print "    interface"
  print "      function strlen(start) bind(c)"
  print "        import"
  print "        type(c_ptr), value :: start"
  print "        integer(c_size_t) :: strlen"
  print "      end function"
  print "    end interface"
  print "    text = \"\""
  print "    if (.not. c_associated(start)) return"
  print "    call c_f_pointer(start, letters, [strlen(start)])"
  print "    text = transfer(letters, repeat(\" \", size(letters)))"
  print "  end function\n"
  print "end module"
}

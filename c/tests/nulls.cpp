// From C++, calls every function with nothing but zeros and null pointers. functions.inc lists them.
#include <petasos.h>

#include <cstdio>
#include <string_view>
#include <type_traits>

template <typename Result, typename... Parameters>
static bool bears_zeros(Result (*function)(Parameters...), std::string_view name) {
    if constexpr (std::is_same_v<Result, petasos_status>) {
        petasos_fail(PETASOS_OTHER, "an earlier error");
        petasos_status status = function(Parameters{}...);
        bool explained = std::string_view(petasos_error_text()).find("null pointer") != name.npos;
        if (name.find("_free") != name.npos || name == "petasos_pending_cancel")
            return status == PETASOS_OK;
        return status == PETASOS_INVALID_INPUT && (explained || name == "petasos_fail");
    } else {
        // Only these three return anything else.
        return name.find("petasos_error_") == 0;
    }
}

int main() {
    int count = 0, failures = 0;
#define FUNCTION(name)                                                                             \
    count++;                                                                                       \
    if (!bears_zeros(name, #name)) {                                                               \
        failures++;                                                                                \
        std::fprintf(stderr, "%s: %s\n", #name, petasos_error_text());                             \
    }
#include "functions.inc"
    std::printf("%d of %d functions bear null pointers\n", count - failures, count);
    return failures > 0 || count == 0;
}

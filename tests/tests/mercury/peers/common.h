/* What the peers share. Each is run as `NAME server PROTOCOL ADDR_FILE` or `NAME client PROTOCOL ADDRESS`. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(claim) \
    do { \
        if (!(claim)) { \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #claim); \
            _Exit(1); \
        } \
    } while (0)
#define OK(call) CHECK((call) == HG_SUCCESS)

static inline void publish(const char *path, const char *address) {
    char draft[4096];
    snprintf(draft, sizeof draft, "%s.tmp", path);
    FILE *file = fopen(draft, "w");
    CHECK(file && fprintf(file, "%s\n", address) > 0 && !fclose(file) && !rename(draft, path));
}

/* A string of `len` letters, to be freed. */
static inline char *letters(size_t len) {
    char *text = (char *)calloc(len + 1, 1);
    CHECK(text);
    for (size_t i = 0; i < len; i++) text[i] = (char)('a' + i % 23);
    return text;
}

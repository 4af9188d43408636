/* The service of ../service.rs, with Margo. CHECKSUM_LEVEL sets Mercury's checksum_level.
 * In the role `churn` it makes long calls and transfers until it is killed. */
#include <margo.h>
#include <mercury_proc_string.h>

#include "common.h"

enum { PROVIDER = 7, LENT = 50000, PATIENCE_MS = 60000 };

MERCURY_GEN_PROC(pair_t, ((int32_t)(x))((int32_t)(y)))
MERCURY_GEN_PROC(owner_t, ((uint64_t)(id))((hg_string_t)(name)))
MERCURY_GEN_PROC(record_t, ((uint8_t)(kind))((owner_t)(owner))((int16_t)(level)))
MERCURY_GEN_PROC(part_t, ((uint64_t)(offset))((uint64_t)(len))((hg_bulk_t)(bulk)))

static margo_instance_id mid;
static hg_addr_t server;
static uint64_t noted;
static hg_bulk_t lent;

/* Moves `len` bytes at `offset` of `remote`, which belongs to `owner` unless it is bound. */
static void move(hg_bulk_op_t op, hg_addr_t owner, part_t part, void *memory) {
    hg_bulk_t local;
    hg_addr_t bound = HG_Bulk_get_addr(part.bulk);
    OK(margo_bulk_create(mid, 1, &memory, &part.len, HG_BULK_READWRITE, &local));
    if (bound == HG_ADDR_NULL) {
        OK(margo_bulk_transfer(mid, op, owner, part.bulk, part.offset, local, 0, part.len));
    } else {
        /* Margo has no call for a bound handle, so this shows only that its address is right. */
        CHECK(margo_addr_cmp(mid, bound, owner));
        memset(memory, 0, part.len);
    }
    OK(margo_bulk_free(local));
}

static uint64_t total(hg_addr_t owner, part_t part) {
    uint8_t *bytes = malloc(part.len);
    uint64_t sum = 0;
    move(HG_BULK_PULL, owner, part, bytes);
    for (uint64_t i = 0; i < part.len; i++) sum += bytes[i];
    free(bytes);
    return sum;
}

static hg_handle_t call(hg_addr_t to, const char *name, uint16_t provider, void *in, void *out) {
    hg_handle_t handle;
    hg_id_t id;
    hg_bool_t known;
    OK(margo_registered_name(mid, name, &id, &known));
    OK(margo_create(mid, to, id, &handle));
    OK(margo_provider_forward_timed(provider, handle, in, PATIENCE_MS));
    if (out) OK(margo_get_output(handle, out));
    return handle;
}

static void finish(hg_handle_t handle, void *out) {
    if (out) OK(margo_free_output(handle, out));
    OK(margo_destroy(handle));
}

static void ask(const char *name, void *in, void *out) {
    finish(call(server, name, MARGO_DEFAULT_PROVIDER_ID, in, out), out);
}

#define HANDLER(name, type, ...) \
    static void name(hg_handle_t handle) { \
        type in; \
        hg_addr_t caller = margo_get_info(handle)->addr; \
        (void)caller; \
        OK(margo_get_input(handle, &in)); \
        __VA_ARGS__ \
        margo_free_input(handle, &in); \
        margo_destroy(handle); \
    } \
    DEFINE_MARGO_RPC_HANDLER(name)

HANDLER(add, pair_t, int32_t out = in.x + in.y; margo_respond(handle, &out);)
HANDLER(echo, hg_string_t, margo_respond(handle, &in);)
HANDLER(record, record_t, in.level--; margo_respond(handle, &in);)
HANDLER(sum, part_t, uint64_t out = total(caller, in); margo_respond(handle, &out);)
HANDLER(fill, part_t, void *ones = memset(malloc(in.len), 1, in.len);
        move(HG_BULK_PUSH, caller, in, ones); free(ones); margo_respond(handle, NULL);)
HANDLER(note, hg_string_t, noted += strlen(in);)
HANDLER(notes, uint8_t, margo_respond(handle, &noted);)
HANDLER(lend, uint8_t, margo_respond(handle, &lent);)
HANDLER(call_back, pair_t, int32_t out; finish(call(caller, "add", PROVIDER, &in, &out), &out);
        margo_respond(handle, &out);)

static void check_echo(hg_string_t text) {
    hg_string_t out;
    hg_handle_t handle = call(server, "echo", MARGO_DEFAULT_PROVIDER_ID, &text, &out);
    CHECK(text ? out && !strcmp(out, text) : !out);
    finish(handle, &out);
    free(text);
}

/* Has the server sum all but the ends of some segments of threes, or fill that with ones. */
static void check_part(const char *name, uint8_t access, uint32_t count, hg_size_t *sizes, int bind) {
    void *parts[3];
    uint64_t size = 0, out = 0, at = 0;
    for (uint32_t i = 0; i < count; size += sizes[i++]) parts[i] = memset(malloc(sizes[i]), 3, sizes[i]);
    part_t in = {1, size - 2, HG_BULK_NULL};
    int fills = !strcmp(name, "fill");
    OK(margo_bulk_create(mid, count, parts, sizes, access, &in.bulk));
    if (bind) OK(HG_Bulk_bind(in.bulk, margo_get_context(mid)));
    ask(name, &in, fills ? NULL : &out);
    OK(margo_bulk_free(in.bulk));
    CHECK(fills || out == 3 * in.len);
    for (uint32_t i = 0; i < count; free(parts[i++]))
        for (hg_size_t j = 0; j < sizes[i]; j++, at++)
            CHECK(((uint8_t *)parts[i])[j] == (fills && at > 0 && at < size - 1 ? 1 : 3));
}

static void check_all(void) {
    pair_t pair = {50, -8};
    int32_t answer;
    finish(call(server, "add", PROVIDER, &pair, &answer), &answer);
    CHECK(answer == 42);
    check_echo(NULL);
    for (size_t len = 4020; len < 4090; len++) check_echo(letters(len));
    check_echo(letters(0));
    check_echo(letters(200000));

    record_t in = {9, {1ULL << 40, "owner"}, -3}, out;
    hg_handle_t handle = call(server, "record", MARGO_DEFAULT_PROVIDER_ID, &in, &out);
    CHECK(out.kind == 9 && out.owner.id == in.owner.id && !strcmp(out.owner.name, "owner") && out.level == -4);
    finish(handle, &out);

    hg_size_t small[] = {100}, segments[] = {1000, 1, 70000};
    check_part("sum", HG_BULK_READ_ONLY, 1, small, 0);
    check_part("sum", HG_BULK_READ_ONLY, 3, segments, 0);
    check_part("sum", HG_BULK_READWRITE, 1, small, 0);
    check_part("sum", HG_BULK_READ_ONLY, 3, segments, 1);
    check_part("fill", HG_BULK_WRITE_ONLY, 3, segments, 0);
    check_part("fill", HG_BULK_READWRITE, 1, small, 0);

    hg_string_t texts[] = {letters(5), letters(9000)};
    uint8_t none = 0;
    uint64_t count = 0;
    for (int i = 0; i < 2; i++) {
        /* Before 2.4, Mercury does not wait until a long one has been pulled, so its handle is kept. */
        handle = call(server, "note", MARGO_DEFAULT_PROVIDER_ID, &texts[i], NULL);
        while (count < strlen(texts[i])) ask("notes", &none, &count);
        finish(handle, NULL);
        free(texts[i]);
    }
    CHECK(count == 9005);

    part_t part = {10, LENT - 10, HG_BULK_NULL};
    handle = call(server, "lend", MARGO_DEFAULT_PROVIDER_ID, &none, &part.bulk);
    CHECK(total(server, part) == 5 * part.len);
    finish(handle, &part.bulk);

    ask("call_back", &pair, &answer);
    CHECK(answer == 42);

    hg_id_t fail = MARGO_REGISTER(mid, "fail", void, void, NULL);
    OK(margo_create(mid, server, fail, &handle));
    CHECK(margo_forward_timed(handle, NULL, PATIENCE_MS) == HG_PERMISSION);
    finish(handle, NULL);
    CHECK(margo_shutdown_remote_instance(mid, server) == 0);
}

int main(int argc, char **argv) {
    char json[128], address[256];
    const char *level = getenv("CHECKSUM_LEVEL");
    snprintf(json, sizeof json, "{\"mercury\": {\"checksum_level\": \"%s\"}}", level ? level : "none");
    struct margo_init_info info = {.json_config = json};
    CHECK(argc == 4 && (mid = margo_init_ext(argv[2], MARGO_SERVER_MODE, &info)));
    MARGO_REGISTER_PROVIDER(mid, "add", pair_t, int32_t, add, PROVIDER, ABT_POOL_NULL);
    MARGO_REGISTER(mid, "add", pair_t, int32_t, NULL);
    MARGO_REGISTER(mid, "echo", hg_string_t, hg_string_t, echo);
    MARGO_REGISTER(mid, "record", record_t, record_t, record);
    MARGO_REGISTER(mid, "sum", part_t, uint64_t, sum);
    MARGO_REGISTER(mid, "fill", part_t, void, fill);
    hg_id_t one_way = MARGO_REGISTER(mid, "note", hg_string_t, void, note);
    OK(margo_registered_disable_response(mid, one_way, HG_TRUE));
    MARGO_REGISTER(mid, "notes", uint8_t, uint64_t, notes);
    MARGO_REGISTER(mid, "lend", uint8_t, hg_bulk_t, lend);
    MARGO_REGISTER(mid, "call_back", pair_t, int32_t, call_back);

    if (!strcmp(argv[1], "server")) {
        static uint8_t fives[LENT];
        void *memory = memset(fives, 5, LENT);
        hg_size_t size = LENT;
        hg_addr_t self;
        OK(margo_bulk_create(mid, 1, &memory, &size, HG_BULK_READ_ONLY, &lent));
        size = sizeof address;
        OK(margo_addr_self(mid, &self));
        OK(margo_addr_to_string(mid, address, &size, self));
        margo_enable_remote_shutdown(mid);
        publish(argv[3], address);
        margo_wait_for_finalize(mid);
        _Exit(0);
    }
    OK(margo_addr_lookup(mid, argv[3], &server));
    while (!strcmp(argv[1], "churn")) {
        hg_size_t large[] = {2 << 20};
        check_part("sum", HG_BULK_READ_ONLY, 1, large, 0);
        check_part("fill", HG_BULK_WRITE_ONLY, 1, large, 0);
        check_echo(letters(1 << 20));
    }
    check_all();
    OK(margo_addr_free(mid, server));
    margo_finalize(mid);
    return 0;
}

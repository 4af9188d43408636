/* Two RPCs with Mercury alone: "length", registered by name, and "sum" of a bound handle, by the id 77. */
#include <mercury.h>
#include <mercury_bulk.h>
#include <mercury_proc_bulk.h>
#include <mercury_proc_string.h>

#include "common.h"

enum { SIZE = 30000 };

static hg_class_t *class;
static hg_context_t *context;
static uint8_t bytes[SIZE];
static hg_bulk_t bulk;
static int done;

static void progress(void) {
    unsigned count;
    HG_Progress(context, 10);
    HG_Trigger(context, 0, 16, &count);
}

static hg_return_t length(hg_handle_t handle) {
    hg_string_t text;
    OK(HG_Get_input(handle, &text));
    uint64_t len = strlen(text);
    OK(HG_Respond(handle, NULL, NULL, &len));
    OK(HG_Free_input(handle, &text));
    return HG_Destroy(handle);
}

static hg_return_t pulled(const struct hg_cb_info *info) {
    uint64_t total = 0;
    OK(info->ret);
    for (size_t i = 0; i < SIZE; i++) total += bytes[i];
    OK(HG_Respond(info->arg, NULL, NULL, &total));
    return HG_Destroy(info->arg);
}

static hg_return_t sum(hg_handle_t handle) {
    hg_bulk_t remote;
    OK(HG_Get_input(handle, &remote));
    OK(HG_Bulk_bind_transfer(context, pulled, handle, HG_BULK_PULL, remote, 0, bulk, 0, SIZE, HG_OP_ID_IGNORE));
    return HG_Free_input(handle, &remote);
}

static hg_return_t answered(const struct hg_cb_info *info) {
    OK(info->ret);
    OK(HG_Get_output(info->info.forward.handle, info->arg));
    done = 1;
    return HG_Free_output(info->info.forward.handle, info->arg);
}

static uint64_t call(hg_addr_t server, hg_id_t id, void *in) {
    hg_handle_t handle;
    uint64_t out;
    OK(HG_Create(context, server, id, &handle));
    OK(HG_Forward(handle, answered, &out, in));
    for (done = 0; !done;) progress();
    OK(HG_Destroy(handle));
    return out;
}

int main(int argc, char **argv) {
    CHECK(argc == 4 && (class = HG_Init(argv[2], HG_TRUE)) && (context = HG_Context_create(class)));
    hg_id_t by_name = HG_Register_name(class, "length", hg_proc_hg_string_t, hg_proc_uint64_t, length);
    OK(HG_Register(class, 77, hg_proc_hg_bulk_t, hg_proc_uint64_t, sum));
    void *memory = memset(bytes, 2, SIZE);
    hg_size_t size = SIZE;
    hg_addr_t addr;
    OK(HG_Bulk_create(class, 1, &memory, &size, HG_BULK_READWRITE, &bulk));
    if (!strcmp(argv[1], "server")) {
        char address[256];
        size = sizeof address;
        OK(HG_Addr_self(class, &addr));
        OK(HG_Addr_to_string(class, address, &size, addr));
        for (publish(argv[3], address);;) progress();
    }
    OK(HG_Addr_lookup2(class, argv[3], &addr));
    hg_string_t few = letters(3), many = letters(10000);
    CHECK(call(addr, by_name, &few) == 3 && call(addr, by_name, &many) == 10000);
    OK(HG_Bulk_bind(bulk, context));
    CHECK(call(addr, 77, &bulk) == 2 * SIZE);
    _Exit(0);
}

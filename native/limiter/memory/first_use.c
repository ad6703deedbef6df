#include "memory/first_use.h"

#include "memory/table.h"

_Atomic uint64_t routine_launches[1 << ROUTINE_BITS];

struct use {
    uint64_t key;
    const void *handle;
    bool looked_up, launched;
};
FITS_TABLE(struct use);

struct uses {
    spin_lock lock;
    struct table table;
};
OWN_STATE(struct uses, own)

static void note(const void *handle, bool launch, bool routine) {
    uint64_t key = use_key(handle), stamp = limits_refresh();
    take_spin_lock(&own()->lock);
    struct use *use = table_put(&own()->table, key);
    bool *done = !use ? NULL : launch ? &use->launched : &use->looked_up;
    /* Before the lock is dropped, so no other thread gets past with the doubt not yet raised. */
    if (!done || !*done) account_doubt_all();
    if (done) *done = true, use->handle = handle;
    if (done && routine && !limits()->any_share) *routine_place(key) = key ^ stamp;
    drop_spin_lock(&own()->lock);
}

void note_launch(const void *handle, bool routine_from_now_on) {
    note(handle, true, routine_from_now_on);
}
void note_lookup(const void *handle) { note(handle, false, false); }

void forget_routines(void) {
    for (int at = 0; at < 1 << ROUTINE_BITS; at++)
        if (routine_launches[at]) routine_launches[at] = 0;
}

static bool forget_if_of(void *entry, void *handle) {
    const struct use *use = entry;
    if (handle && use->handle != handle) return false;
    *routine_place(use->key) = 0;
    return true;
}

void forget_uses(const void *handle) {
    take_spin_lock(&own()->lock);
    table_remove_if(&own()->table, forget_if_of, (void *)handle);
    drop_spin_lock(&own()->lock);
}

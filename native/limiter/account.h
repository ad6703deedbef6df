/* This process's account: what it holds on each card, and whether the workload may take more.
 *
 * Memory is reserved before the driver is asked, and settled or cancelled after. Allocations and
 * frees run side by side. A context call has its card to itself, so that it can be measured. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "table.h"

/* The driver hands out memory in pages of this size, and packs small allocations into them. */
#define DRIVER_PAGE (2ull << 20)

struct reservation {
    int card;
    enum memory kind;
    uint64_t bytes;
};

/* False if the limits cannot be enforced. Nothing else here may be called then. */
bool account_open(void);

/* Gets this process a slot. Needed to hold memory, not to report it. */
bool account_join(void);

bool account_reserve(struct reservation reservation);
void account_cancel(struct reservation reservation);
void account_settle_allocation(struct reservation reservation, void *context, uint64_t pointer,
                               uint64_t bytes);

/* A context's size is not known beforehand, so this reserves an estimate. */
bool account_reserve_context(int card, struct reservation *reservation);

/* False if the context turned out to take the workload over its limit. */
bool account_settle_context(struct reservation reservation, void *context);

/* A release is noted before the driver is asked, because from then on another thread may be given
 * the same address. The memory stays counted until the driver has really let it go. */
struct release {
    struct holding allocation;
    bool known, last_in_page;
};
struct release account_begin_free(uint64_t pointer);
void account_end_free(struct release release, bool freed);

/* Brackets a call that may destroy a context, and with it the context's allocations. */
int account_begin_destroy(void *context);
void account_end_destroy(int card, void *destroyed_context);

/* What the whole workload holds, freshly measured. */
uint64_t account_used(int card);

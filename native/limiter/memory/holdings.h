/* What this process holds that belongs to a context, by the driver's name for it. */
#pragma once

#include "memory/account.h"

enum holding_type { POINTER, ARRAY, CONTEXT, HOLDING_TYPES };

struct holding {
    uint64_t key;
    uint64_t bytes; /* 0 for a pointer that shares a page, since the page carries the charge */
    void *context;
    uint32_t sharers; /* of a page */
    int8_t card;
    uint8_t kind;
};

/* Settles a reservation. */
void holdings_add(enum holding_type type, const struct reservation *reservation, void *context,
                  uint64_t key, uint64_t bytes);

/* A release is noted before the driver is asked, because from then on another thread may be given
 * the same address. The memory stays counted until the driver has really let it go. */
struct release {
    enum holding_type type;
    struct holding holding;
    uint64_t bytes;
};
bool holdings_begin_release(enum holding_type type, uint64_t key, struct release *release);
void holdings_end_release(const struct release *release, bool released);

/* For a context that has ended. A primary one takes with it what its green contexts held. */
void holdings_drop_context(int card, void *context, bool primary);

bool holdings_several_contexts(void);

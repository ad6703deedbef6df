#include "memory/holdings.h"

#include "memory/table.h"

FITS_TABLE(struct holding);

/* Under the account's lock. */
struct holdings {
    struct table tables[HOLDING_TYPES], pages;
    atomic_bool several_contexts;
};
OWN_STATE(struct holdings, own)

static uint64_t page_key(uint64_t pointer) { return pointer / DRIVER_PAGE + 1; }

static bool shares_page(enum holding_type type, const struct holding *holding) {
    return type == POINTER && !holding->bytes;
}

/* Returns the bytes that leave with it. */
static uint64_t leave_page(const struct holding *holding) {
    struct holding *page = table_find(&own()->pages, page_key(holding->key));
    if (!page || --page->sharers) return 0;
    table_remove(&own()->pages, page);
    return DRIVER_PAGE;
}

static uint64_t join_page(const struct holding *holding) {
    struct holding *page = table_put(&own()->pages, page_key(holding->key));
    return page && page->sharers++ ? 0 : DRIVER_PAGE;
}

static RARE void uncount(enum holding_type type, const struct holding *holding) {
    uint64_t bytes = shares_page(type, holding) ? leave_page(holding) : holding->bytes;
    account_count_locked(holding->card, holding->kind, -(int64_t)bytes);
}

/* Returns the bytes that it adds. What cannot be recorded stays counted until it is measured. */
static uint64_t record(enum holding_type type, const struct holding *holding) {
    struct holding *entry = table_put(&own()->tables[type], holding->key);
    /* The name is only given again if a call that we do not see has freed it. */
    if (entry && entry->sharers) uncount(type, entry);
    if (entry) *entry = *holding;
    if (type == CONTEXT) own()->several_contexts = own()->tables[CONTEXT].count > 1;
    return shares_page(type, holding) ? join_page(holding) : holding->bytes;
}

void holdings_add(enum holding_type type, const struct reservation *reservation, void *context,
                  uint64_t key, uint64_t bytes) {
    if (type == POINTER) bytes = bytes < DRIVER_PAGE ? 0 : reservation->bytes;
    struct holding holding = {key, bytes, context, 1, (int8_t)reservation->card, reservation->kind};
    account_lock();
    account_settle_locked(reservation, (int64_t)record(type, &holding));
    account_unlock();
}

bool holdings_begin_release(enum holding_type type, uint64_t key, struct release *release) {
    account_lock();
    struct holding *holding = table_find(&own()->tables[type], key);
    if (holding) {
        uint64_t bytes = shares_page(type, holding) ? leave_page(holding) : holding->bytes;
        *release = (struct release){type, *holding, bytes};
        table_remove(&own()->tables[type], holding);
        account_begin_locked(release->holding.card);
    }
    account_unlock();
    return holding;
}

void holdings_end_release(const struct release *release, bool released) {
    const struct holding *holding = &release->holding;
    account_lock();
    uint64_t kept = released ? 0 : record(release->type, holding);
    account_settle_locked(&(struct reservation){holding->card, holding->kind, 0},
                          (int64_t)kept - (int64_t)release->bytes);
    account_unlock();
}

struct ended {
    enum holding_type type;
    int card;
    void *context;
    bool primary;
};

static bool drop_if_ended(void *entry, void *argument) {
    const struct holding *holding = entry;
    const struct ended *ended = argument;
    bool gone =
        holding->card == ended->card &&
        (holding->context == ended->context ||
         (ended->primary && !table_find(&own()->tables[CONTEXT], (uintptr_t)holding->context)));
    if (gone) uncount(ended->type, holding);
    return gone;
}

void holdings_drop_context(int card, void *context, bool primary) {
    account_lock();
    for (enum holding_type type = POINTER; type <= ARRAY; type++)
        table_remove_if(&own()->tables[type], drop_if_ended,
                        &(struct ended){type, card, context, primary});
    own()->several_contexts = own()->tables[CONTEXT].count > 1;
    account_unlock();
}

bool holdings_several_contexts(void) { return own()->several_contexts; }

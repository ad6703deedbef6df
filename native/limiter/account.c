#include "account.h"

#include <pthread.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "limits_file.h"
#include "measure.h"
#include "old_glibc.h"
#include "usage_file.h"

/* A little above the 400 MiB or so that users report, until a real one has been measured. */
#define FIRST_CONTEXT_ESTIMATE (448ull << 20)
#define MOST_COLLISIONS 8

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool opened;

static struct {
    struct card_account {
        uint64_t counted[2]; /* by enum memory, reservations included */
        int64_t correction;  /* what the driver showed beyond counted device memory */
        unsigned contexts;
        bool stale; /* a context came or went, and no measurement has succeeded since */
    } cards[MOST_CARDS];
    /* An allocation under a page has 0 bytes here, and its page carries the charge. */
    struct table allocations, pages, contexts;
    /* A measurement that overlaps a driver call cannot be compared with our count. */
    unsigned calls_under_way;
    uint64_t calls_begun;
} own;

static void forget_parent(void) {
    memset(&own, 0, sizeof own);
    usage_forget_slot();
    pthread_mutex_init(&lock, NULL);
}

static void open_once(void) {
    opened = limits() && usage_open(limits()->usage_path);
    if (opened) pthread_atfork(NULL, NULL, forget_parent);
}

bool account_open(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_once);
    return opened;
}

bool account_join(void) {
    if (!account_open()) return false;
    pthread_mutex_lock(&lock);
    bool joined = usage_claim_slot();
    pthread_mutex_unlock(&lock);
    return joined;
}

static void publish(int card) {
    struct card_account *account = &own.cards[card];
    int64_t device = (int64_t)account->counted[DEVICE_MEMORY] + account->correction;
    usage_publish(card, device > 0 ? (uint64_t)device : 0, account->counted[MANAGED_MEMORY]);
}

static void count(int card, enum memory kind, int64_t change) {
    own.cards[card].counted[kind] += (uint64_t)change;
    publish(card);
}

static void begin_call(void) {
    own.calls_under_way++;
    own.calls_begun++;
}

/* Corrects our count by the driver's figure. Drops the lock meanwhile. */
static bool measure(int card) {
    struct card_account *account = &own.cards[card];
    if (!account->contexts || own.calls_under_way) return false;
    uint64_t calls_before = own.calls_begun, measured;
    pthread_mutex_unlock(&lock);
    bool available = measure_own_memory(card, &measured);
    pthread_mutex_lock(&lock);
    if (own.calls_begun != calls_before) return false;
    account->stale = false;
    if (!available) return false;
    account->correction = (int64_t)measured - (int64_t)account->counted[DEVICE_MEMORY];
    publish(card);
    return true;
}

static bool within_limit(int card, uint64_t more) {
    uint64_t limit = limits()->cards[card].bytes;
    return limit == NO_LIMIT || (more <= limit && usage_total(card) <= limit - more);
}

static void step_aside(int collisions) {
    struct timespec pause = {0, (1000 + getpid() * 7919L % 20000) << collisions};
    pthread_mutex_unlock(&lock);
    nanosleep(&pause, NULL);
    pthread_mutex_lock(&lock);
}

/* Publish first and add up afterwards: of two processes that race, at least one sees the other. */
static bool take(struct reservation wanted) {
    for (int collisions = 0; collisions < MOST_COLLISIONS; collisions++) {
        if (!within_limit(wanted.card, wanted.bytes)) return false;
        count(wanted.card, wanted.kind, (int64_t)wanted.bytes);
        if (within_limit(wanted.card, 0)) return true;
        count(wanted.card, wanted.kind, -(int64_t)wanted.bytes);
        step_aside(collisions);
    }
    return false;
}

static bool make_room_in_tables(void) {
    return table_make_room(&own.allocations, own.calls_under_way) &&
           table_make_room(&own.pages, own.calls_under_way) &&
           table_make_room(&own.contexts, own.calls_under_way);
}

bool account_reserve(struct reservation wanted) {
    pthread_mutex_lock(&lock);
    if (own.cards[wanted.card].stale) measure(wanted.card);
    bool taken = take(wanted);
    if (!taken) {
        measure(wanted.card);
        usage_clear_dead();
        taken = take(wanted);
    }
    if (taken) begin_call();
    bool recordable = make_room_in_tables();
    pthread_mutex_unlock(&lock);
    if (taken && !recordable) account_cancel(wanted);
    return taken && recordable;
}

void account_cancel(struct reservation reservation) {
    pthread_mutex_lock(&lock);
    count(reservation.card, reservation.kind, -(int64_t)reservation.bytes);
    own.calls_under_way--;
    pthread_mutex_unlock(&lock);
}

static uint64_t page_key(uint64_t pointer) { return pointer / DRIVER_PAGE + 1; }

/* Returns the bytes that the allocation added. */
static uint64_t record(struct holding allocation) {
    table_add(&own.allocations, allocation);
    if (allocation.bytes) return allocation.bytes;
    struct holding *page = table_find(&own.pages, page_key(allocation.key));
    if (!page) {
        page = table_add(&own.pages, (struct holding){page_key(allocation.key), DRIVER_PAGE,
                                                      allocation.context, 0, allocation.card,
                                                      allocation.kind});
    }
    return page->sharers++ ? 0 : DRIVER_PAGE;
}

/* Returns whether it was the last of its page. Leaves the counts alone. */
static bool unrecord(struct holding *allocation) {
    struct holding *page = allocation->bytes ? NULL : table_find(&own.pages, page_key(allocation->key));
    table_remove(&own.allocations, allocation);
    if (!page || --page->sharers) return false;
    table_remove(&own.pages, page);
    return true;
}

static uint64_t bytes_released(struct release release) {
    return release.last_in_page ? DRIVER_PAGE : release.allocation.bytes;
}

static struct release take_out(uint64_t pointer) {
    struct holding *allocation = table_find(&own.allocations, pointer);
    if (!allocation) return (struct release){.known = false};
    struct release release = {.allocation = *allocation, .known = true};
    release.last_in_page = unrecord(allocation);
    return release;
}

void account_settle_allocation(struct reservation reservation, void *context, uint64_t pointer,
                               uint64_t bytes) {
    pthread_mutex_lock(&lock);
    /* The address is only given again if a call that we do not see has freed it. */
    struct release missed = take_out(pointer);
    if (missed.known)
        count(missed.allocation.card, missed.allocation.kind, -(int64_t)bytes_released(missed));
    uint64_t added = record((struct holding){pointer, bytes < DRIVER_PAGE ? 0 : reservation.bytes,
                                             context, 0, (int8_t)reservation.card,
                                             reservation.kind});
    count(reservation.card, reservation.kind, (int64_t)added - (int64_t)reservation.bytes);
    own.calls_under_way--;
    pthread_mutex_unlock(&lock);
}

struct release account_begin_free(uint64_t pointer) {
    pthread_mutex_lock(&lock);
    begin_call();
    struct release release = take_out(pointer);
    pthread_mutex_unlock(&lock);
    return release;
}

void account_end_free(struct release release, bool freed) {
    pthread_mutex_lock(&lock);
    if (release.known && (freed || make_room_in_tables())) {
        uint64_t kept = freed ? 0 : record(release.allocation);
        count(release.allocation.card, release.allocation.kind,
              (int64_t)kept - (int64_t)bytes_released(release));
    }
    own.calls_under_way--;
    pthread_mutex_unlock(&lock);
}

uint64_t account_context_estimate(int card) {
    uint64_t measured = usage_context_size(card);
    return measured ? measured : FIRST_CONTEXT_ESTIMATE;
}

bool account_settle_context(struct reservation reservation, void *context) {
    int card = reservation.card;
    struct card_account *account = &own.cards[card];
    pthread_mutex_lock(&lock);
    table_add(&own.contexts, (struct holding){(uintptr_t)context, reservation.bytes, context, 0,
                                              (int8_t)card, DEVICE_MEMORY});
    own.calls_under_way--;
    account->contexts++;
    account->stale = true;
    /* With nothing else on the card, what the driver shows is the size of a context. */
    if (measure(card) && account->counted[DEVICE_MEMORY] == reservation.bytes)
        usage_set_context_size(card, (uint64_t)((int64_t)reservation.bytes + account->correction));
    if (!within_limit(card, 0)) usage_clear_dead();
    bool fits = account->correction <= 0 || within_limit(card, 0);
    pthread_mutex_unlock(&lock);
    return fits;
}

void account_begin_destroy(void) {
    pthread_mutex_lock(&lock);
    begin_call();
    pthread_mutex_unlock(&lock);
}

static void uncount(const struct holding *holding) {
    count(holding->card, holding->kind, -(int64_t)holding->bytes);
}

void account_end_destroy(void *context) {
    pthread_mutex_lock(&lock);
    own.calls_under_way--;
    struct holding *known = table_find(&own.contexts, (uintptr_t)context);
    if (known) {
        int card = known->card;
        if (--own.cards[card].contexts == 0) own.cards[card].correction = 0;
        own.cards[card].stale = true;
        table_remove_context(&own.allocations, context, uncount);
        table_remove_context(&own.pages, context, uncount);
        table_remove_context(&own.contexts, context, uncount);
        measure(card);
    }
    pthread_mutex_unlock(&lock);
}

uint64_t account_used(int card) {
    pthread_mutex_lock(&lock);
    measure(card);
    usage_clear_dead();
    uint64_t used = usage_total(card);
    pthread_mutex_unlock(&lock);
    return used;
}

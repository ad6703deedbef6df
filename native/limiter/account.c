#include "account.h"

#include <pthread.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "libc.h"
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
        /* Shared by allocations and frees. A measurement needs it alone, or the driver's figure
         * could not be compared with our count. Taken before `lock`. */
        pthread_rwlock_t calls;
    } cards[MOST_CARDS];
    /* An allocation under a page has 0 bytes here, and its page carries the charge. */
    struct table allocations, pages, contexts;
    unsigned calls_under_way; /* each may add an entry to the tables */
} own;

static void reset(void) {
    memset(&own, 0, sizeof own);
    for (int card = 0; card < MOST_CARDS; card++)
        own.cards[card].calls = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
    usage_forget_slot();
    pthread_mutex_init(&lock, NULL);
}

static void open_once(void) {
    reset();
    opened = limits() && usage_open(limits()->usage_path);
    if (opened) call_in_forked_children(reset);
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

/* Corrects our count by the driver's figure. Needs the card to itself. */
static bool measure(int card) {
    struct card_account *account = &own.cards[card];
    uint64_t measured;
    if (!account->contexts || !measure_own_memory(card, &measured)) return false;
    pthread_mutex_lock(&lock);
    account->correction = (int64_t)measured - (int64_t)account->counted[DEVICE_MEMORY];
    publish(card);
    pthread_mutex_unlock(&lock);
    return true;
}

/* Does not wait, because a free may take as long as the kernels before it. */
static void measure_if_quiet(int card) {
    if (pthread_rwlock_trywrlock(&own.cards[card].calls) != 0) return;
    measure(card);
    pthread_rwlock_unlock(&own.cards[card].calls);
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

static bool reserve(struct reservation wanted, bool clear_dead) {
    pthread_mutex_lock(&lock);
    if (clear_dead) usage_clear_dead();
    own.calls_under_way++;
    bool taken = make_room_in_tables() && take(wanted);
    if (!taken) own.calls_under_way--;
    pthread_mutex_unlock(&lock);
    return taken;
}

/* Called with `lock` held, and releases it. */
static void end_call(int card) {
    own.calls_under_way--;
    pthread_mutex_unlock(&lock);
    pthread_rwlock_unlock(&own.cards[card].calls);
}

bool account_reserve(struct reservation wanted) {
    for (int tries = 0; tries < 2; tries++) {
        if (tries) measure_if_quiet(wanted.card);
        pthread_rwlock_rdlock(&own.cards[wanted.card].calls);
        if (reserve(wanted, tries)) return true;
        pthread_rwlock_unlock(&own.cards[wanted.card].calls);
    }
    return false;
}

void account_cancel(struct reservation reservation) {
    pthread_mutex_lock(&lock);
    count(reservation.card, reservation.kind, -(int64_t)reservation.bytes);
    end_call(reservation.card);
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
    end_call(reservation.card);
}

struct release account_begin_free(uint64_t pointer) {
    pthread_mutex_lock(&lock);
    struct release release = take_out(pointer);
    own.calls_under_way += release.known;
    pthread_mutex_unlock(&lock);
    if (release.known) pthread_rwlock_rdlock(&own.cards[release.allocation.card].calls);
    return release;
}

void account_end_free(struct release release, bool freed) {
    if (!release.known) return;
    pthread_mutex_lock(&lock);
    if (freed || make_room_in_tables()) {
        uint64_t kept = freed ? 0 : record(release.allocation);
        count(release.allocation.card, release.allocation.kind,
              (int64_t)kept - (int64_t)bytes_released(release));
    }
    end_call(release.allocation.card);
}

bool account_reserve_context(int card, struct reservation *reservation) {
    uint64_t known = usage_context_size(card);
    *reservation = (struct reservation){card, DEVICE_MEMORY, known ? known : FIRST_CONTEXT_ESTIMATE};
    pthread_rwlock_wrlock(&own.cards[card].calls);
    measure(card);
    if (reserve(*reservation, true)) return true;
    pthread_rwlock_unlock(&own.cards[card].calls);
    return false;
}

bool account_settle_context(struct reservation reservation, void *context) {
    int card = reservation.card;
    struct card_account *account = &own.cards[card];
    int64_t correction_before = account->correction;
    account->contexts++;
    bool measured = measure(card);
    int64_t excess = account->correction - correction_before;
    if (measured && account->contexts == 1)
        usage_set_context_size(card, (uint64_t)((int64_t)reservation.bytes + excess));
    pthread_mutex_lock(&lock);
    table_add(&own.contexts, (struct holding){(uintptr_t)context, reservation.bytes, context, 0,
                                              (int8_t)card, DEVICE_MEMORY});
    if (excess > 0) usage_clear_dead();
    bool fits = excess <= 0 || within_limit(card, 0);
    end_call(card);
    return fits;
}

int account_begin_destroy(void *context) {
    pthread_mutex_lock(&lock);
    struct holding *known = table_find(&own.contexts, (uintptr_t)context);
    int card = known ? known->card : NOT_GRANTED;
    pthread_mutex_unlock(&lock);
    if (card != NOT_GRANTED) pthread_rwlock_wrlock(&own.cards[card].calls);
    return card;
}

static void uncount(const struct holding *holding) {
    count(holding->card, holding->kind, -(int64_t)holding->bytes);
}

void account_end_destroy(int card, void *destroyed_context) {
    if (card == NOT_GRANTED) return;
    if (destroyed_context) {
        pthread_mutex_lock(&lock);
        if (--own.cards[card].contexts == 0) own.cards[card].correction = 0;
        table_remove_context(&own.allocations, destroyed_context, uncount);
        table_remove_context(&own.pages, destroyed_context, uncount);
        table_remove_context(&own.contexts, destroyed_context, uncount);
        pthread_mutex_unlock(&lock);
        measure(card);
    }
    pthread_rwlock_unlock(&own.cards[card].calls);
}

uint64_t account_used(int card) {
    measure_if_quiet(card);
    pthread_mutex_lock(&lock);
    usage_clear_dead();
    uint64_t used = usage_total(card);
    pthread_mutex_unlock(&lock);
    return used;
}

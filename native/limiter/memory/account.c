#include "memory/account.h"

#include <pthread.h>
#include <unistd.h>

#include "old_glibc.h"
#include "files/readings_file.h"
#include "files/usage_file.h"
#include "memory/survey.h"

#define MOST_COLLISIONS 8
/* A free takes as long as the kernels before it, so we cannot wait for every call to end. */
#define PATIENCE_WITH_THREADS (100 * MILLISECOND)
#define MOST_READINGS_AWAITED 3
/* A workload that grows is measured this often, for what no call that we see has taken. */
#define GROWTH_SURVEY_INTERVAL (100 * MILLISECOND)

struct account {
    spin_lock lock;
    struct card_account {
        struct tab *tab; /* NULL until the process has used the card */
        _Atomic uint64_t *published[2];
        uint64_t counted[2]; /* by enum memory */
        int64_t handed_back; /* to the correction, by account_settle_pool */
        uint64_t most_held;
        uint64_t stamp; /* of the limits under which it made its claim */
        _Atomic uint64_t doubts_waited_out;
    } cards[MOST_CARDS];
};
OWN_STATE(struct account, own)

static atomic_bool opened;

static void open_once(void) {
    if (!limits() || !usage_open(limits()->usage_path)) return;
    readings_open(limits()->readings_path);
    opened = true;
}

bool account_open(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!opened) pthread_once(&once, open_once);
    return opened;
}

void account_lock(void) { take_spin_lock(&own()->lock); }
void account_unlock(void) { drop_spin_lock(&own()->lock); }

static void put(_Atomic uint64_t *place, uint64_t value) {
    atomic_store_explicit(place, value, memory_order_release);
}

static void stir(struct card_account *account, int more_calls) {
    put(&account->tab->activity, account->tab->activity + ONE_CHANGE + (uint64_t)more_calls);
}

static void count(struct card_account *account, enum memory kind, int64_t change) {
    if (!change) return;
    put(account->published[kind], account->counted[kind] += (uint64_t)change);
}

/* After the driver has made the change, or a reading from before it could pass for a later one. */
static void date_change(struct card_account *account) {
    put(&account->tab->round, readings_round_begun());
}

static uint64_t held(const struct card_account *account) {
    int64_t device =
        (int64_t)(account->counted[DEVICE_MEMORY] + (uint64_t)account->tab->correction);
    return (device > 0 ? (uint64_t)device : 0) + account->counted[MANAGED_MEMORY];
}

/* The usual way, which reads nothing of other processes. Whoever cuts the limit writes the stamp
 * and then reads our count, and we do the reverse, so one of us sees the other. */
static bool take_within_claim(struct card_account *account, enum memory kind, uint64_t bytes) {
    uint64_t wanted = held(account) + bytes;
    if (wanted > account->tab->claim) return false;
    *account->published[kind] = account->counted[kind] += bytes;
    if (wanted <= account->tab->claim && account->stamp == limits_stamp()) return true;
    count(account, kind, -(int64_t)bytes);
    return false;
}

/* Publish first and add up afterwards: of two processes that race, at least one sees the other. */
static bool take_beyond_claim(const struct reservation *wanted) {
    struct card_account *account = &own()->cards[wanted->card];
    for (int collisions = 0; collisions < MOST_COLLISIONS; collisions++) {
        uint64_t stamp = limits_refresh(), limit = limits()->cards[wanted->card].bytes;
        if (limit != NO_LIMIT && usage_total(wanted->card) + wanted->bytes > limit) return false;
        count(account, wanted->kind, (int64_t)wanted->bytes);
        account->tab->claim = held(account);
        account->stamp = stamp;
        if (usage_claims_fit(wanted->card, usage_own_slot()) && stamp == limits_stamp())
            return true;
        account->tab->claim = 0;
        count(account, wanted->kind, -(int64_t)wanted->bytes);
        account_unlock();
        pause_for((1000 + getpid() * 7919L % 20000) << collisions);
        account_lock();
    }
    return false;
}

static void attach(struct card_account *account, int card, int slot) {
    account->published[DEVICE_MEMORY] = &usage->counts[slot].device[card];
    account->published[MANAGED_MEMORY] = &usage->counts[slot].managed[card];
    account->tab = &usage->tabs[card][slot];
    date_change(account);
}

static bool try_to_take(const struct reservation *wanted) {
    struct card_account *account = &own()->cards[wanted->card];
    int slot = usage_join();
    if (slot < 0) return false;
    account_lock();
    if (!account->tab) attach(account, wanted->card, slot);
    stir(account, 1);
    bool taken = take_beyond_claim(wanted);
    if (!taken) stir(account, -1);
    account_unlock();
    return taken;
}

static struct tab *own_tab(int card) {
    return usage_own_slot() < 0 ? NULL : &usage->tabs[card][usage_own_slot()];
}

static bool has_doubt(const struct tab *tab) { return tab && tab->doubts != tab->settled; }

static bool needs_survey(int card) {
    return usage->cards[card].doubts != usage->cards[card].settled;
}

/* The agent's last reading will not do if something has changed since by an unknown amount. */
static void survey_now(int card, bool afresh) {
    uint64_t round = readings_round_begun();
    survey(card);
    bool wanted = afresh || needs_survey(card);
    for (int awaited = 0; wanted && awaited < MOST_READINGS_AWAITED; awaited++) {
        if (usage->cards[card].source != FROM_AGENT || !readings_wait_for_one_after(round)) return;
        round = readings_round_begun();
        survey(card);
        wanted = has_doubt(own_tab(card)) && !CALLS_UNDER_WAY(own_tab(card)->activity);
    }
}

/* Our other threads' next allocations wait here too, so a quiet moment comes. */
static void survey_when_quiet(int card, bool afresh) {
    struct tab *tab = own_tab(card);
    _Atomic uint64_t *waited_out = &own()->cards[card].doubts_waited_out;
    int64_t give_up_at = steady_time() + PATIENCE_WITH_THREADS;
    while (has_doubt(tab) && CALLS_UNDER_WAY(tab->activity) && *waited_out != tab->doubts) {
        if (steady_time() > give_up_at) *waited_out = tab->doubts;
        pause_for(MILLISECOND / 20);
    }
    survey_now(card, afresh);
}

static RARE bool reserve_slowly(const struct reservation *wanted) {
    if (wanted->card == NOT_GRANTED || wanted->bytes > LARGEST) return false;
    uint64_t since_survey = (uint64_t)(steady_time() - usage->cards[wanted->card].surveyed_at);
    if (needs_survey(wanted->card) || since_survey > GROWTH_SURVEY_INTERVAL) {
        usage->cards[wanted->card].surveyed_at = steady_time();
        survey_when_quiet(wanted->card, false);
    }
    if (try_to_take(wanted)) return true;
    if (wanted->bytes > limits()->cards[wanted->card].bytes) return false;
    survey_when_quiet(wanted->card, true);
    return try_to_take(wanted);
}

bool account_reserve(const struct reservation *wanted) {
    if (wanted->card != NOT_GRANTED && wanted->bytes <= LARGEST && !needs_survey(wanted->card)) {
        struct card_account *account = &own()->cards[wanted->card];
        bool taken = false;
        account_lock();
        if (account->tab) {
            stir(account, 1);
            taken = take_within_claim(account, wanted->kind, wanted->bytes);
            if (!taken) stir(account, -1);
        }
        account_unlock();
        if (taken) return true;
    }
    return reserve_slowly(wanted);
}

RARE bool account_extend(struct reservation *reservation, uint64_t more_bytes) {
    struct reservation more = {reservation->card, reservation->kind, more_bytes};
    if (!try_to_take(&more)) {
        survey(more.card);
        if (!try_to_take(&more)) return false;
    }
    account_settle(&more, (int64_t)more_bytes);
    reservation->bytes += more_bytes;
    return true;
}

void account_begin_locked(int card) { stir(&own()->cards[card], 1); }

void account_count_locked(int card, enum memory kind, int64_t change) {
    struct card_account *account = &own()->cards[card];
    if (!account->tab) return;
    stir(account, 1);
    account_settle_locked(&(struct reservation){card, kind, 0}, change);
}

/* While a size is in doubt the total holds a guess, so the survey that ends the doubt does this. */
static RARE void note_most_held(struct card_account *account, int card) {
    if (needs_survey(card)) return;
    account->most_held = held(account);
    usage_note_peak(card);
}

void account_settle_locked(const struct reservation *reservation, int64_t kept) {
    struct card_account *account = &own()->cards[reservation->card];
    count(account, reservation->kind, kept - (int64_t)reservation->bytes);
    if (kept > 0 && held(account) > account->most_held) note_most_held(account, reservation->card);
    if (kept || reservation->bytes) date_change(account);
    stir(account, -1);
}

void account_settle(const struct reservation *reservation, int64_t kept) {
    account_lock();
    account_settle_locked(reservation, kept);
    account_unlock();
}

static RARE void doubt_locked(int card) {
    struct card_account *account = &own()->cards[card];
    date_change(account);
    stir(account, 0);
    account->tab->doubts++;
    usage->cards[card].doubts++;
}

/* A survey may have seen the pool shrink before we did, and taken it off the correction. That part
 * goes back, or it would come off twice. Where we cannot tell how much it was, all of it does. */
static RARE void hand_back(int card, int64_t shrunk_by, const struct checkpoint *last) {
    struct card_account *account = &own()->cards[card];
    atomic_fetch_add(&account->tab->activity, ONE_CHANGE); /* before we read what surveys wrote */
    if (account->tab->checks == last->checks) return;
    int64_t seen = last->correction - (account->tab->correction - account->handed_back);
    if (account->tab->doubts != last->doubts) {
        seen = shrunk_by;
        doubt_locked(card);
    }
    seen = seen < 0 ? 0 : seen < shrunk_by ? seen : shrunk_by;
    account->tab->correction += seen;
    account->handed_back += seen;
}

void account_settle_pool(const struct reservation *reservation, bool reserved, int64_t change,
                         struct checkpoint *last) {
    struct card_account *account = &own()->cards[reservation->card];
    if (!reserved && !change) return;
    account_lock();
    if (account->tab) {
        if (!reserved) stir(account, 1);
        if (change < 0 && reservation->kind == DEVICE_MEMORY)
            hand_back(reservation->card, -change, last);
        if (change > (int64_t)reservation->bytes) doubt_locked(reservation->card);
        *last = (struct checkpoint){account->tab->checks, account->tab->doubts,
                                    account->tab->correction - account->handed_back};
        account_settle_locked(reservation, change);
    }
    account_unlock();
}

RARE void account_doubt(int card) {
    account_lock();
    if (own()->cards[card].tab) doubt_locked(card);
    account_unlock();
}

void account_doubt_all(void) {
    for (int card = 0; account_open() && card < limits()->card_count; card++) account_doubt(card);
}

RARE void account_refuse(int card) {
    if (card != NOT_GRANTED) usage->cards[card].refusals++;
}

bool account_check(int card) {
    limits_refresh();
    survey_when_quiet(card, false);
    if (usage_total(card) <= limits()->cards[card].bytes) return true;
    account_refuse(card);
    return false;
}

uint64_t account_measured(int card) {
    struct tab *tab = own_tab(card);
    bool measured = tab && !has_doubt(tab) && !CALLS_UNDER_WAY(tab->activity) &&
                    usage->cards[card].source != FROM_COUNTING;
    return measured ? usage_device(usage_own_slot(), card) : 0;
}

uint64_t account_used(int card) {
    survey_now(card, false);
    return usage_total(card);
}

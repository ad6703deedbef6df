#include "compute/watcher.h"

#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "compute/budget.h"
#include "compute/timing.h"
#include "files/usage_file.h"
#include "memory/first_use.h"

#define ROSTER_INTERVAL (250 * MILLISECOND)
#define SHARED_TICK (2 * MILLISECOND)
#define LONE_TICK (10 * MILLISECOND) /* while no neighbour is launching */
#define TICKING_AFTER_LAUNCH (200 * MILLISECOND)
#define DEMAND_FADING (200 * MILLISECOND)
#define DEMAND_THAT_CLAIMS 0.75f /* of the share */
#define LONGEST_GAP (10 * MILLISECOND)
#define PATIENCE_AT_EXIT SECOND

/* Under the card's timing lock. */
struct watched_card {
    struct contention contention;
    int64_t ticked_at, wanted_at, done;
    float worked, rested; /* fading sums of its card time, and of the gaps that it left */
    bool waiting, lent;
};

struct watcher {
    pthread_mutex_t starting;
    atomic_bool started, exiting, looking, any_contested, contested[MOST_CARDS];
    atomic_int own_share[MOST_CARDS];
    atomic_int parked; /* a futex */
    struct watched_card cards[MOST_CARDS];
    /* The thread's own. */
    struct roster roster;
    struct sighting sightings[MOST_NEIGHBOURS];
    ino_t sighted[MOST_NEIGHBOURS];
};
OWN_STATE(struct watcher, own)

bool watcher_any_contested(void) { return own()->any_contested; }
bool watcher_is_contested(int card) { return own()->contested[card]; }
const struct contention *watcher_contention(int card) { return &own()->cards[card].contention; }

int watcher_own_share(int card) {
    int cap = limits()->cards[card].share;
    return cap ? cap : own()->own_share[card];
}

static void want(int card, int64_t now, bool waiting) {
    own()->cards[card].wanted_at = now;
    own()->cards[card].waiting = waiting;
    if (own()->contested[card] && own()->parked && atomic_exchange(&own()->parked, 0))
        syscall(SYS_futex, &own()->parked, FUTEX_WAKE_PRIVATE, 1);
}

void watcher_note_waiting(int card, int64_t now) { want(card, now, true); }

void watcher_note_launch(int card, int64_t now, bool lent) {
    own()->cards[card].lent = lent;
    want(card, now, false);
}

static void follow_roster(void) {
    struct roster *roster = &own()->roster;
    limits_refresh();
    roster_refresh(roster);
    bool any = false;
    for (int card = 0; card < limits()->card_count; card++) {
        own()->own_share[card] = roster->own_share[card];
        bool contested = false;
        for (int at = 0; at < roster->count; at++)
            contested |= roster->neighbours[at].card == card &&
                         (roster->neighbours[at].share || watcher_own_share(card));
        any |= own()->contested[card] = contested;
    }
    own()->any_contested = any;
    /* Each time, since a launch that began before the first may have been noted after it. */
    if (any) forget_routines();
}

static int sight_neighbours(int card, struct sighting *found[MOST_NEIGHBOURS]) {
    int count = 0;
    for (int at = 0; at < own()->roster.count; at++) {
        const struct neighbour *each = &own()->roster.neighbours[at];
        if (each->card != card) continue;
        struct sighting *sighting = found[count++] = &own()->sightings[at];
        if (own()->sighted[at] != each->inode) *sighting = (struct sighting){0};
        own()->sighted[at] = each->inode;
        sighting->share = each->share;
        sighting->activity = activity_of(each);
    }
    return count;
}

/* Publishes the sum of the workload's processes, and returns how many are busy. */
static unsigned publish(int card, struct activity ours) {
    int slot = usage_own_slot();
    if (slot >= 0) usage->activities[card][slot] = ours;
    for (int at = usage_slots() - 1; at >= 0; at--) {
        struct activity sibling = usage->activities[card][at];
        if (at == slot || !is_within(sibling.at, LEASE, ours.at)) continue;
        ours.busy += sibling.busy > 0;
        ours.claiming += sibling.claiming > 0;
        if (sibling.wanted_at > ours.wanted_at) ours.wanted_at = sibling.wanted_at;
    }
    activity_publish(card, ours);
    return ours.busy;
}

/* A program that waits for its kernels leaves gaps, and what is launched in one runs on past it.
 * So one that would use most of its share if it were alone does not lend its short gaps. */
static bool is_claiming(int card, bool busy, int64_t span, int64_t now) {
    struct watched_card *state = &own()->cards[card];
    int64_t done = timing_done(card);
    float sharers = 1 + state->contention.rivals, worked = (float)(done - state->done);
    if (busy || worked * sharers > (float)span) worked = (float)span / sharers;
    float kept = (float)DEMAND_FADING / (float)(DEMAND_FADING + span);
    state->done = done;
    state->worked = (state->worked + worked) * kept;
    state->rested = (state->rested + !state->waiting * ((float)span - worked * sharers)) * kept;
    float share = watcher_own_share(card) ? watcher_own_share(card) : state->contention.rest;
    bool demanding =
        100 * state->worked > DEMAND_THAT_CLAIMS * share * (state->worked + state->rested);
    bool in_gap = !state->waiting && now - state->wanted_at < LONGEST_GAP;
    return !state->lent && (busy || (in_gap && demanding));
}

static void tick(int card, int64_t now, struct sighting *const *neighbours, int count) {
    struct watched_card *state = &own()->cards[card];
    int64_t span = now - state->ticked_at, today = time_of_day();
    state->ticked_at = now;
    timing_collect(card);
    bool busy = timing_is_busy(card);
    if (busy) state->wanted_at = now;
    bool claiming = is_claiming(card, busy, span, now);
    struct activity ours = {today, today - (now - state->wanted_at), busy, claiming};
    unsigned siblings = publish(card, ours) - busy;
    float rest = state->contention.rest;
    contention_update(&state->contention, neighbours, count, watcher_own_share(card), busy,
                      siblings, (float)(span < LEASE ? span : LEASE) / SECOND, today);
    timing_set_rivals(card, state->contention.rivals);
    budget_reprice(card, timing_queued(card), rest);
}

/* Returns how soon the card needs another look, or 0 if not before the next launch. */
static int64_t look_at(int card) {
    struct watched_card *state = &own()->cards[card];
    struct sighting *neighbours[MOST_NEIGHBOURS];
    int count = sight_neighbours(card, neighbours);
    int64_t pause = 0;
    timing_lock(card);
    own()->looking = true;
    int64_t now = steady_time();
    if (!own()->contested[card]) {
        state->contention = (struct contention){0};
        timing_set_rivals(card, 0);
    } else if (!own()->exiting) {
        tick(card, now, neighbours, count);
        if (now - state->wanted_at < TICKING_AFTER_LAUNCH)
            pause = state->contention.lately_shared ? SHARED_TICK : LONE_TICK;
    }
    own()->looking = false;
    timing_unlock(card);
    return pause;
}

static void *watch(void *nothing) {
    prctl(PR_SET_NAME, "gpuslice");
    for (int64_t listed_at = steady_time(), pause = 0; !own()->exiting;) {
        if (steady_time() - listed_at >= ROSTER_INTERVAL) {
            follow_roster();
            listed_at = steady_time();
        }
        /* Set before the look, so that a launch which the look misses ends the wait. */
        own()->parked = !pause;
        pause = 0;
        for (int card = 0; card < limits()->card_count; card++) {
            int64_t wanted = look_at(card);
            if (wanted && (!pause || wanted < pause)) pause = wanted;
        }
        if (pause) {
            own()->parked = 0;
            pause_for(pause);
        } else {
            struct timespec longest = {0, ROSTER_INTERVAL};
            syscall(SYS_futex, &own()->parked, FUTEX_WAIT_PRIVATE, 1, &longest);
        }
    }
    return nothing;
}

/* The thread must be out of the driver before that is torn down. A signal's handler may exit in the
 * middle of a launch, and so while it holds a lock of ours or the driver's. */
static void stop_at_exit(void) {
    own()->exiting = true;
    for (int64_t until = steady_time() + PATIENCE_AT_EXIT; own()->looking && steady_time() < until;)
        pause_for(MILLISECOND / 10);
}

/* The program's signals must go to the program's threads. */
static bool start_thread(void) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(&thread, NULL, watch, NULL) == 0;
    sigprocmask(SIG_SETMASK, &before, NULL);
    return started;
}

static RARE void start(void) {
    pthread_mutex_lock(&own()->starting);
    if (!own()->started && activity_open()) {
        follow_roster();
        atexit(stop_at_exit);
        if (!start_thread()) {
            complain("compute shares are not guaranteed, because no thread can be started");
            for (int card = 0; card < MOST_CARDS; card++) own()->contested[card] = false;
            own()->any_contested = false;
        }
    }
    own()->started = true;
    pthread_mutex_unlock(&own()->starting);
}

void watcher_start(void) {
    if (!own()->started) start();
}

#include "compute/budget.h"

#include "compute/watcher.h"
#include "files/usage_file.h"

/* How far back unused time can be drawn on. It lets short bursts run at full speed. */
#define MOST_CREDIT SECOND
#define MOST_CREDIT_WITHOUT_SHARE (100 * MILLISECOND)
/* While this is paid, the lender makes up for the kernels that were queued when it came back. */
#define MOST_OWED_FOR_LOANS (200 * MILLISECOND)
#define WAKING_RISE 1.1 /* in the cost of time, from one look to the next */

int64_t budget_paid_until(int card) {
    struct shared_card *shared = &usage->cards[card];
    /* The file outlives a reboot, and the clock does not. */
    if (shared->paid_at > steady_time() + SECOND) shared->paid_until = shared->paid_at = 0;
    return shared->paid_until;
}

static double cost_at_rest(float rest) { return rest > 0 ? 100 / rest : 1; }

static void pay(int card, double cost, int64_t most_credit) {
    struct shared_card *shared = &usage->cards[card];
    int64_t now = steady_time(), earliest = now - most_credit, before = shared->paid_until;
    shared->paid_at = now;
    while (!atomic_compare_exchange_weak(&shared->paid_until, &before,
                                         (before > earliest ? before : earliest) + (int64_t)cost))
        continue;
}

void budget_charge(int card, int64_t elapsed) {
    if (!elapsed) return;
    int share = watcher_own_share(card);
    float part = usage->times[card].part;
    if (share)
        pay(card, (double)elapsed * (part > 0 && part < 2 ? part : 1) * 100 / share, MOST_CREDIT);
    else
        pay(card, (double)elapsed * cost_at_rest(watcher_contention(card)->rest),
            MOST_CREDIT_WITHOUT_SHARE);
}

/* What was saved up while an owner slept is not to be spent as it wakes. */
void budget_reprice(int card, int64_t queued, float rest_before) {
    double rise = cost_at_rest(watcher_contention(card)->rest) / cost_at_rest(rest_before);
    double cost = (double)queued * cost_at_rest(rest_before) * (rise - 1);
    if (!watcher_own_share(card) && (queued || rise > WAKING_RISE))
        pay(card, cost, rise > WAKING_RISE ? 0 : MOST_CREDIT_WITHOUT_SHARE);
}

void budget_forgive(int card, int64_t now) {
    _Atomic int64_t *paid_until = &usage->cards[card].paid_until;
    int64_t before = *paid_until, latest = now + MOST_OWED_FOR_LOANS;
    while (before > latest && !atomic_compare_exchange_weak(paid_until, &before, latest)) continue;
}

#include "compute/budget.h"

#include "files/usage_file.h"
#include "process/process.h"

/* How far back unused time can be drawn on. It lets short bursts run at full speed. */
#define MOST_CREDIT SECOND

struct idleness {
    atomic_bool idle[MOST_CARDS];
};
OWN_STATE(struct idleness, own)

int64_t budget_paid_until(int card) {
    struct shared_card *shared = &usage->cards[card];
    /* The file outlives a reboot, and the clock does not. */
    if (shared->paid_at > steady_time() + SECOND) shared->paid_until = shared->paid_at = 0;
    return shared->paid_until;
}

void budget_charge(int card, int64_t elapsed) {
    if (!elapsed) return;
    float part = usage->times[card].part;
    int64_t card_time = part > 0 && part < 2 ? (int64_t)((double)elapsed * part) : elapsed;
    struct shared_card *shared = &usage->cards[card];
    int share = limits()->cards[card].share; /* a resize may have taken it away */
    int64_t cost = own()->idle[card] || !share ? card_time : card_time * 100 / share;
    int64_t now = steady_time(), earliest = now - MOST_CREDIT, before = shared->paid_until;
    shared->paid_at = now;
    while (!atomic_compare_exchange_weak(&shared->paid_until, &before,
                                         (before > earliest ? before : earliest) + cost))
        continue;
}

void budget_set_idle(int card, bool idle, int64_t busy_until) {
    own()->idle[card] = idle;
    _Atomic int64_t *paid_until = &usage->cards[card].paid_until;
    int64_t before = *paid_until;
    while (idle && before > busy_until &&
           !atomic_compare_exchange_weak(paid_until, &before, busy_until))
        continue;
}

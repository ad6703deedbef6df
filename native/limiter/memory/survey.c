#include "memory/survey.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

#include "files/readings_file.h"
#include "files/usage_file.h"
#include "memory/measure.h"
#include "process/process.h"

#define NOT_AVAILABLE (~0ull)

struct survey {
    pthread_mutex_t lock;
    int card, slots;
    pid_t pids[SLOT_COUNT];
    struct {
        uint64_t activity, doubts;
        uint64_t listed; /* 0 if the driver does not show it */
    } seen[SLOT_COUNT];
    uint64_t outsiders;
    uint64_t round; /* slots that have changed in it or since are not described */
};
OWN_STATE(struct survey, own)

static struct tab *tab_of(const struct survey *found, int slot) {
    return &usage->tabs[found->card][slot];
}

static bool was_quiet(const struct survey *found, int slot) {
    struct tab *tab = tab_of(found, slot);
    return tab->round < found->round && tab->activity == found->seen[slot].activity &&
           !CALLS_UNDER_WAY(found->seen[slot].activity);
}

static void note(struct survey *found, int slots, pid_t pid, uint64_t bytes, bool belongs(pid_t)) {
    if (pid <= 0 || !bytes || bytes == NOT_AVAILABLE) return;
    for (int slot = 0; slot < slots; slot++)
        if (found->pids[slot] == pid) {
            found->seen[slot].listed = bytes;
            return;
        }
    if (belongs(pid)) found->outsiders += bytes;
}

/* A driver may list processes without their memory, and an agent may be unable to see them. */
static bool shows_our_memory(const struct survey *found) {
    bool holds_any = false;
    for (int slot = 0; slot < found->slots; slot++) {
        if (found->seen[slot].listed) return true;
        holds_any |= usage->counts[slot].device[found->card] && was_quiet(found, slot);
    }
    return !holds_any;
}

static bool is_alive(pid_t pid) { return kill(pid, 0) == 0 || errno == EPERM; }

static bool is_among(const nvmlProcessInfo_t *list, unsigned count, unsigned pid) {
    while (count && list[count - 1].pid != pid) count--;
    return count;
}

static enum source read_best_source(struct survey *found) {
    unsigned count, drawing_count = 0;
    nvmlProcessInfo_t *list = measure_processes(found->card, &count);
    nvmlProcessInfo_t *drawing = list && limits()->in_container
                                     ? measure_graphics_processes(found->card, &drawing_count)
                                     : NULL;
    /* After the lists, so that a process that has just joined is not taken for an outsider. */
    int slots = usage_slots();
    usage_find_processes(slots, found->pids);
    found->round = UINT64_MAX;
    found->outsiders = 0;
    for (unsigned at = 0; at < count; at++)
        note(found, slots, (pid_t)list[at].pid, list[at].usedGpuMemory, is_in_container);
    for (unsigned at = 0; at < drawing_count; at++)
        if (!is_among(list, count, drawing[at].pid))
            note(found, slots, (pid_t)drawing[at].pid, drawing[at].usedGpuMemory, is_in_container);
    free(drawing);
    bool usable = list && shows_our_memory(found);
    free(list);
    if (usable) return FROM_PROCESS_LIST;

    struct readings *readings = readings_latest();
    if (!readings) return FROM_COUNTING;
    found->round = readings->round;
    found->outsiders = 0;
    for (struct process_reading *each = readings->processes; readings->count--; each++)
        if (each->card == (uint64_t)found->card)
            note(found, slots, (pid_t)each->pid, each->bytes, is_alive);
    free(readings);
    return shows_our_memory(found) ? FROM_AGENT : FROM_COUNTING;
}

/* Returns false if the slot was too busy to be judged. */
static bool correct(struct survey *found, int slot) {
    struct tab *tab = tab_of(found, slot);
    uint64_t counted = usage->counts[slot].device[found->card], listed = found->seen[slot].listed;
    if (!was_quiet(found, slot)) return false;
    int64_t correction = (int64_t)(listed - counted);
    if (listed) tab->checks++;
    if ((listed || !counted) && tab->correction != correction) {
        tab->correction = correction;
        /* We may have been put to sleep since the check, and have undone a newer correction. */
        if (!was_quiet(found, slot)) {
            tab->doubts++;
            usage->cards[found->card].doubts++;
        }
    }
    return true;
}

/* The cgroup's counter also has what no list shows. It can be split up only if nobody was busy. */
static bool read_cgroup(struct survey *found) {
    uint64_t total, ours = 0;
    if (!measure_cgroup(found->card, &total)) return false;
    bool quiet = found->slots == usage_slots();
    for (int slot = 0; slot < found->slots; slot++) {
        ours += usage_device(slot, found->card);
        quiet &= was_quiet(found, slot);
    }
    /* It may lack what was allocated before its limit was set, so it can only add. */
    if (quiet && total > ours + found->outsiders) found->outsiders = total - ours;
    return true;
}

void survey(int card) {
    struct shared_card *shared = &usage->cards[card];
    struct survey *found = own();
    pthread_mutex_lock(&found->lock);
    uint64_t doubts = shared->doubts;
    found->card = card;
    found->slots = usage_slots();
    for (int slot = 0; slot < found->slots; slot++) {
        found->seen[slot].doubts = tab_of(found, slot)->doubts;
        found->seen[slot].activity = tab_of(found, slot)->activity;
        found->seen[slot].listed = 0;
    }
    enum source source = read_best_source(found);
    bool conclusive = true;
    for (int slot = 0; slot < found->slots; slot++) {
        struct tab *tab = tab_of(found, slot);
        if (source == FROM_COUNTING || correct(found, slot))
            tab->settled = found->seen[slot].doubts;
        else
            conclusive &= tab->settled == tab->doubts;
    }
    shared->source = read_cgroup(found) ? FROM_CGROUP : source;
    shared->outsiders = found->outsiders;
    usage_claims_fit(card, -1);
    shared->surveyed_at = steady_time();
    if (conclusive) {
        shared->settled = doubts;
        usage_note_peak(card);
    }
    pthread_mutex_unlock(&found->lock);
}

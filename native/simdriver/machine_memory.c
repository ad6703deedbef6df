/* Who holds a card's memory. Taking and giving back make no system call unless the card is full. */
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "state.h"

#define ANY_CGROUP 0

static uint64_t held(const struct sim_card *card, enum sim_memory kind, uint64_t cgroup) {
    uint64_t bytes = 0;
    for (int row = state->rows_used - 1; row >= 0; row--)
        if (cgroup == ANY_CGROUP || state->rows[row].cgroup == cgroup)
            bytes += state->rows[row].bytes[card->number][kind];
    return bytes;
}

static uint64_t capacity(const struct sim_card *card) {
    return card->total > card->reserved ? card->total - card->reserved : 0;
}

/* The cgroup's entry, or else the first unused one. */
static struct cgroup_limit *entry_for(const struct sim_card *card, uint64_t cgroup) {
    for (int at = 0; at < MOST_CGROUPS; at++) {
        struct cgroup_limit *entry = &state->limits[card->number][at];
        if (entry->cgroup == cgroup || !entry->cgroup) return entry;
    }
    return NULL;
}

static struct cgroup_limit *limit_of(const struct sim_card *card, uint64_t cgroup) {
    struct cgroup_limit *entry = cgroup ? entry_for(card, cgroup) : NULL;
    return entry && entry->cgroup == cgroup ? entry : NULL;
}

static bool has_room(const struct sim_card *card, uint64_t cgroup, uint64_t bytes) {
    struct cgroup_limit *limit = limit_of(card, cgroup);
    return card->preused + held(card, SIM_DEVICE, ANY_CGROUP) + bytes <= capacity(card) &&
           (!limit || held(card, SIM_DEVICE, cgroup) + bytes <= limit->bytes);
}

bool sim_take(const struct sim_card *card, enum sim_memory kind, uint64_t bytes) {
    if (own_row() < 0) return false;
    struct row *row = &state->rows[own_row()];
    for (int tries = 0; tries < 3; tries++) {
        if (tries) clear_dead_rows();
        if (tries && !has_room(card, row->cgroup, bytes)) break;
        if (kind == SIM_DEVICE && bytes > capacity(card)) break;
        row->bytes[card->number][kind] += bytes;
        if (kind == SIM_MANAGED || has_room(card, row->cgroup, 0)) return true;
        row->bytes[card->number][kind] -= bytes;
    }
    return false;
}

void sim_give_back(const struct sim_card *card, enum sim_memory kind, uint64_t bytes) {
    state->rows[own_row()].bytes[card->number][kind] -= bytes;
}

uint64_t sim_used(const struct sim_card *card) {
    clear_dead_rows();
    uint64_t used =
        card->preused + held(card, SIM_DEVICE, ANY_CGROUP) + held(card, SIM_MANAGED, ANY_CGROUP);
    return used < capacity(card) ? used : capacity(card);
}

unsigned sim_processes(const struct sim_card *card, struct sim_process found[SIM_MOST_PROCESSES]) {
    unsigned count = 0;
    for (int row = 0; row < state->rows_used; row++) {
        uint64_t bytes = state->rows[row].bytes[card->number][SIM_DEVICE];
        for (int number = 0; card->mig && !card->parent && number < SIM_MOST_CARDS; number++)
            if (sim_instance(card, number)) bytes += state->rows[row].bytes[number][SIM_DEVICE];
        pid_t pid = bytes ? row_pid(row) : -1;
        if (pid >= 0)
            found[count++] =
                (struct sim_process){row, (unsigned)pid, bytes, state->rows[row].draws};
    }
    return count;
}

uint64_t sim_cgroup_at(const char *path) {
    struct statfs system;
    struct stat status;
    bool found = statfs(path, &system) == 0 && system.f_type == CGROUP2_SUPER_MAGIC &&
                 syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) == 0;
    return found ? status.st_ino : 0;
}

bool sim_set_cgroup_limit(const struct sim_card *card, uint64_t cgroup, uint64_t bytes) {
    lock_state();
    struct cgroup_limit *entry = entry_for(card, cgroup);
    if (entry) {
        entry->bytes = bytes;
        entry->cgroup = cgroup;
    }
    unlock_state();
    return entry;
}

bool sim_get_cgroup_limit(const struct sim_card *card, uint64_t cgroup, uint64_t *limit,
                          uint64_t *used) {
    struct cgroup_limit *entry = limit_of(card, cgroup);
    if (!entry) return false;
    clear_dead_rows();
    *limit = entry->bytes;
    *used = held(card, SIM_DEVICE, cgroup);
    return true;
}

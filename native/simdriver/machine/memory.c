/* Who holds a card's memory. Taking and giving back make no system call unless the card is full. */
#include "machine/state.h"

static uint64_t held(const struct sim_card *card, enum sim_memory kind) {
    uint64_t bytes = 0;
    for (int row = state->rows_used - 1; row >= 0; row--)
        bytes += state->rows[row].bytes[card->number][kind];
    return bytes;
}

static uint64_t capacity(const struct sim_card *card) {
    return card->total > card->reserved ? card->total - card->reserved : 0;
}

static bool has_room(const struct sim_card *card, const struct row *row, uint64_t bytes) {
    uint64_t taken = card->preused + held(card, SIM_DEVICE) + cgroups_reserve(card, row);
    return taken + bytes <= capacity(card) && cgroup_allows(card, row, bytes);
}

bool sim_take(const struct sim_card *card, enum sim_memory kind, uint64_t bytes) {
    if (own_row() < 0) return false;
    struct row *row = &state->rows[own_row()];
    for (int tries = 0; tries < 3; tries++) {
        if (tries) clear_dead_rows();
        if (tries && !has_room(card, row, bytes)) break;
        if (kind == SIM_DEVICE && bytes > capacity(card)) break;
        row->bytes[card->number][kind] += bytes;
        if (kind == SIM_MANAGED || has_room(card, row, 0)) return true;
        row->bytes[card->number][kind] -= bytes;
    }
    return false;
}

void sim_give_back(const struct sim_card *card, enum sim_memory kind, uint64_t bytes) {
    struct row *row = &state->rows[own_row()];
    uint64_t left = row->bytes[card->number][kind] -= bytes;
    if (kind == SIM_DEVICE && left < row->uncounted[card->number])
        row->uncounted[card->number] = left;
}

uint64_t sim_used(const struct sim_card *card) {
    clear_dead_rows();
    uint64_t used = card->preused + held(card, SIM_DEVICE) + held(card, SIM_MANAGED);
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

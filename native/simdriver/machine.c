#include "machine.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Where a container runtime mounts the machine, beside a marker for each card it hands over. */
#define CONTAINER_FOLDER "/dev/gpuslice-sim"

/* Byte 0 of the state file is the machine's lock. Byte 1 + n is locked by the process in row n,
 * so the kernel tells us when it dies, and its pid as the asker would see it. */
struct state {
    uint64_t rows_used;
    struct row {
        uint64_t occupied;
        uint64_t bytes[SIM_MOST_CARDS][2];
    } rows[SIM_MOST_PROCESSES];
};

static struct sim_machine machine;
static struct state *state;
static int state_file = -1;
static struct row *own_row;
static pthread_mutex_t threads = PTHREAD_MUTEX_INITIALIZER;

static bool is_handed_over(const char *folder, const char *uuid) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/visible", folder);
    if (access(path, F_OK) != 0) return true;
    snprintf(path, sizeof path, "%s/visible/%s", folder, uuid);
    return access(path, F_OK) == 0;
}

static bool read_cards(const char *folder) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/cards", folder);
    FILE *file = fopen(path, "re");
    if (!file) return false;
    unsigned long long context_mib, reserved, preused;
    long long total;
    int mig;
    bool readable = fscanf(file, "gpuslice-sim 1 context %llu", &context_mib) == 1;
    for (int number = 0; readable && number < SIM_MOST_CARDS; number++) {
        struct sim_card card = {.number = number};
        if (fscanf(file, " card %47s %31s %lld %llu %llu %d %d %95[^\n]", card.uuid, card.bus_id,
                   &total, &reserved, &preused, &mig, &card.compute_mode, card.model) != 8)
            break;
        card.size_known = total >= 0;
        /* A card that cannot tell its size shares the host's memory. */
        card.total = (card.size_known ? (uint64_t)total : 128 * 1024) * SIM_MIB;
        card.reserved = reserved * SIM_MIB;
        card.preused = preused * SIM_MIB;
        card.mig = mig;
        if (is_handed_over(folder, card.uuid)) machine.cards[machine.card_count++] = card;
    }
    fclose(file);
    if (readable) machine.context_bytes = context_mib * SIM_MIB;
    return readable;
}

static void forget_parent(void) {
    own_row = NULL;
    pthread_mutex_init(&threads, NULL);
}

static void open_machine(void) {
    const char *folder = getenv("GPUSLICE_SIM_DIR");
    if (!folder) folder = CONTAINER_FOLDER;
    if (!read_cards(folder)) return;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/state", folder);
    state_file = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    if (state_file < 0 || ftruncate(state_file, sizeof *state) != 0) return;
    void *mapped = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, state_file, 0);
    if (mapped == MAP_FAILED) return;
    state = mapped;
    pthread_atfork(NULL, NULL, forget_parent);
}

const struct sim_machine *sim_machine(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_machine);
    return state ? &machine : NULL;
}

static struct flock byte_lock(short type, off_t byte) {
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

static void lock_machine(void) {
    pthread_mutex_lock(&threads);
    struct flock lock = byte_lock(F_WRLCK, 0);
    while (fcntl(state_file, F_SETLKW, &lock) != 0 && errno == EINTR) continue;
}

static void unlock_machine(void) {
    struct flock lock = byte_lock(F_UNLCK, 0);
    fcntl(state_file, F_SETLK, &lock);
    pthread_mutex_unlock(&threads);
}

/* -1 if the row's process is dead, 0 if it is in a pid namespace that we cannot see. */
static pid_t row_pid(uint64_t row) {
    /* The OFD form also sees this process's own lock, which the other library may hold. */
    struct flock lock = byte_lock(F_WRLCK, (off_t)row + 1);
    if (fcntl(state_file, F_OFD_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) return -1;
    return lock.l_pid > 0 ? lock.l_pid : 0;
}

static void free_memory_of_the_dead(void) {
    for (uint64_t row = 0; row < state->rows_used; row++)
        if (state->rows[row].occupied && row_pid(row) < 0) {
            memset(state->rows[row].bytes, 0, sizeof state->rows[row].bytes);
            state->rows[row].occupied = 0;
        }
}

static bool claim_row(void) {
    free_memory_of_the_dead();
    for (uint64_t row = 0; row < SIM_MOST_PROCESSES; row++) {
        struct flock lock = byte_lock(F_WRLCK, (off_t)row + 1);
        if (state->rows[row].occupied || fcntl(state_file, F_SETLK, &lock) != 0) continue;
        if (row >= state->rows_used) state->rows_used = row + 1;
        own_row = &state->rows[row];
        own_row->occupied = 1;
        return true;
    }
    return false;
}

static uint64_t held(const struct sim_card *card, enum sim_memory kind) {
    uint64_t bytes = 0;
    for (uint64_t row = 0; row < state->rows_used; row++)
        bytes += state->rows[row].bytes[card->number][kind];
    return bytes;
}

static uint64_t capacity(const struct sim_card *card) {
    return card->total > card->reserved ? card->total - card->reserved : 0;
}

static bool has_room(const struct sim_card *card, uint64_t bytes) {
    return card->preused + held(card, SIM_DEVICE) + bytes <= capacity(card);
}

bool sim_take(const struct sim_card *card, enum sim_memory kind, uint64_t bytes) {
    lock_machine();
    bool taken = own_row || claim_row();
    if (taken && kind == SIM_DEVICE && !has_room(card, bytes)) {
        free_memory_of_the_dead();
        taken = has_room(card, bytes);
    }
    if (taken) own_row->bytes[card->number][kind] += bytes;
    unlock_machine();
    return taken;
}

void sim_give_back(const struct sim_card *card, enum sim_memory kind, uint64_t bytes) {
    lock_machine();
    own_row->bytes[card->number][kind] -= bytes;
    unlock_machine();
}

uint64_t sim_used(const struct sim_card *card) {
    lock_machine();
    free_memory_of_the_dead();
    uint64_t used = card->preused + held(card, SIM_DEVICE) + held(card, SIM_MANAGED);
    unlock_machine();
    return used < capacity(card) ? used : capacity(card);
}

unsigned sim_processes(const struct sim_card *card, struct sim_process *found, unsigned room) {
    unsigned count = 0;
    lock_machine();
    for (uint64_t row = 0; row < state->rows_used; row++) {
        uint64_t bytes = state->rows[row].bytes[card->number][SIM_DEVICE];
        pid_t pid = bytes ? row_pid(row) : -1;
        if (pid <= 0) continue;
        if (count < room) found[count] = (struct sim_process){(unsigned)pid, bytes};
        count++;
    }
    unlock_machine();
    return count;
}

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "machine/state.h"

struct state *state;
static int state_file = -1;
static _Atomic int claimed_row = -1;
static pthread_mutex_t threads = PTHREAD_MUTEX_INITIALIZER;

static void forget_parent(void) {
    claimed_row = -1;
    pthread_mutex_init(&threads, NULL);
}

bool open_state(const char *folder) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/state", folder);
    state_file = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    if (state_file < 0) return false;
    if (lseek(state_file, 0, SEEK_END) < (off_t)sizeof *state &&
        ftruncate(state_file, sizeof *state) != 0)
        return false;
    void *mapped = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, state_file, 0);
    if (mapped == MAP_FAILED) return false;
    madvise(mapped, sizeof *state, MADV_RANDOM); /* most of the file is never used */
    state = mapped;
    pthread_atfork(NULL, NULL, forget_parent);
    return true;
}

static struct flock byte_lock(short type, off_t byte) {
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

void lock_state(void) {
    pthread_mutex_lock(&threads);
    struct flock lock = byte_lock(F_WRLCK, 0);
    while (fcntl(state_file, F_SETLKW, &lock) != 0 && errno == EINTR) continue;
}

void unlock_state(void) {
    struct flock lock = byte_lock(F_UNLCK, 0);
    fcntl(state_file, F_SETLK, &lock);
    pthread_mutex_unlock(&threads);
}

pid_t row_pid(int row) {
    /* The OFD form also sees this process's own lock, which the other library may hold. */
    struct flock lock = byte_lock(F_WRLCK, (off_t)row + 1);
    if (fcntl(state_file, F_OFD_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) return -1;
    return lock.l_pid > 0 ? lock.l_pid : 0;
}

static bool is_dead(int row) { return state->rows[row].occupied && row_pid(row) < 0; }

void clear_dead_rows(void) {
    for (int row = 0; row < state->rows_used; row++) {
        if (!is_dead(row)) continue;
        lock_state();
        if (is_dead(row)) {
            for (int card = 0; card < SIM_MOST_CARDS; card++)
                state->rows[row].bytes[card][SIM_DEVICE] =
                    state->rows[row].bytes[card][SIM_MANAGED] = 0;
            engines_forget(row);
            state->rows[row].occupied = 0;
        }
        unlock_state();
    }
}

int own_row(void) {
    if (claimed_row >= 0) return claimed_row;
    clear_dead_rows();
    struct lineage lineage = own_lineage();
    lock_state();
    for (int row = 0; claimed_row < 0 && row < SIM_MOST_PROCESSES; row++) {
        struct flock lock = byte_lock(F_WRLCK, (off_t)row + 1);
        if (state->rows[row].occupied || fcntl(state_file, F_SETLK, &lock) != 0) continue;
        if (row >= state->rows_used) state->rows_used = row + 1;
        /* The locks do not keep out this process's other library. */
        if (atomic_exchange(&state->rows[row].occupied, 1)) continue;
        state->rows[row].lineage = lineage;
        for (int card = 0; card < SIM_MOST_CARDS; card++) state->rows[row].uncounted[card] = 0;
        state->rows[row].draws = getenv("GPUSLICE_SIM_GRAPHICS") != NULL;
        claimed_row = row;
    }
    unlock_state();
    return claimed_row;
}

#include "files/readings_file.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "files/usage_file.h"
#include "process/process.h"

#define VERSION 1
#define OLDEST (5 * SECOND)
#define PATIENCE (1500 * MILLISECOND)
#define MOST_TRIES 20

const struct readings_file *readings_file;

void readings_open(const char *path) {
    int file = *path ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    if (file < 0) return;
    if (lseek(file, 0, SEEK_END) >= (off_t)sizeof *readings_file) {
        const struct readings_file *mapped =
            mmap(NULL, sizeof *mapped, PROT_READ, MAP_SHARED, file, 0);
        if (mapped != MAP_FAILED && mapped->version == VERSION) readings_file = mapped;
    }
    close(file);
}

static bool copy_whole(struct readings *copy) {
    uint64_t writes = readings_file->writes;
    memcpy(copy, &readings_file->latest, offsetof(struct readings, processes));
    if (copy->count > MOST_READINGS) return false;
    memcpy(copy->processes, readings_file->latest.processes, copy->count * sizeof *copy->processes);
#ifndef __SANITIZE_THREAD__ /* which has no fences */
    atomic_thread_fence(memory_order_acquire);
#endif
    return writes % 2 == 0 && readings_file->writes == writes;
}

struct readings *readings_latest(void) {
    struct readings *copy = readings_file ? malloc(sizeof *copy) : NULL;
    for (int tries = 0; copy && tries < MOST_TRIES; tries++) {
        bool whole = copy_whole(copy);
        if (copy->taken_at < time_of_day() - OLDEST) break;
        if (whole) return copy;
        pause_for(MILLISECOND / 10);
    }
    free(copy);
    return NULL;
}

bool readings_wait_for_one_after(uint64_t round) {
    int64_t give_up_at = steady_time() + PATIENCE;
    usage_want_reading();
    while (readings_file && steady_time() < give_up_at) {
        if (readings_file->latest.round > round && readings_file->writes % 2 == 0) return true;
        pause_for(2 * MILLISECOND);
    }
    return false;
}

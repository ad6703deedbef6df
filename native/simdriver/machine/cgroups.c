/* Driver 615's limits on cgroups, by the rules of its `misc` controller, which are the harsher.
 * A cgroup is known by its folder's inode, which is the same in every namespace. */
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "machine/state.h"

static uint64_t cgroup_at(const char *path) {
    struct statfs system;
    struct stat status;
    bool found = statfs(path, &system) == 0 && system.f_type == CGROUP2_SUPER_MAGIC &&
                 syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) == 0;
    return found ? status.st_ino : 0;
}

/* A cgroup namespace hides its root's ancestors from us, though not from the kernel. So whoever
 * makes the container lists their inodes. */
static void read_lineage(const char *path, struct lineage *lineage) {
    char above[PATH_MAX];
    int count = 0;
    *lineage = (struct lineage){0};
    snprintf(above, sizeof above - 3 * MOST_LEVELS, "%s", path);
    while (count < MOST_LEVELS && (lineage->cgroups[count] = cgroup_at(above))) {
        count++;
        strcat(above, "/..");
    }
    snprintf(above, sizeof above, "%s/parent-cgroups", sim_machine()->folder);
    FILE *file = count ? fopen(above, "re") : NULL;
    unsigned long long inode;
    while (file && count < MOST_LEVELS && fscanf(file, "%llu", &inode) == 1)
        lineage->cgroups[count++] = inode;
    if (file) fclose(file);
}

struct lineage own_lineage(void) {
    char line[PATH_MAX], path[2 * PATH_MAX];
    struct lineage lineage = {0};
    FILE *file = sim_machine()->driver_major >= 615 ? fopen("/proc/self/cgroup", "re") : NULL;
    while (file && fgets(line, sizeof line, file)) {
        if (strncmp(line, "0::", 3) != 0) continue;
        snprintf(path, sizeof path, "/sys/fs/cgroup%.*s", (int)strcspn(line + 3, "\n"), line + 3);
        read_lineage(path, &lineage);
    }
    if (file) fclose(file);
    return lineage;
}

/* The cgroup's entry, or else the first unused one. An entry is never removed. */
static struct cgroup_limit *entry_for(const struct sim_card *card, uint64_t cgroup) {
    for (int at = 0; at < MOST_CGROUPS; at++) {
        struct cgroup_limit *entry = &state->limits[card->number][at];
        if (entry->cgroup == cgroup || !entry->cgroup) return entry;
    }
    return NULL;
}

/* Only the nearest is charged. */
static struct cgroup_limit *nearest_limit(const struct sim_card *card, const struct lineage *from) {
    for (int level = 0; level < MOST_LEVELS && from->cgroups[level]; level++) {
        struct cgroup_limit *entry = entry_for(card, from->cgroups[level]);
        if (entry && entry->cgroup) return entry;
    }
    return NULL;
}

static uint64_t charged(const struct sim_card *card, const struct cgroup_limit *limit) {
    uint64_t bytes = 0;
    for (struct row *row = state->rows; row < state->rows + state->rows_used; row++)
        if (row->occupied && nearest_limit(card, &row->lineage) == limit)
            bytes += row->bytes[card->number][SIM_DEVICE] - row->uncounted[card->number];
    return bytes;
}

bool cgroup_allows(const struct sim_card *card, const struct row *row, uint64_t bytes) {
    struct cgroup_limit *limit = nearest_limit(card, &row->lineage);
    return !limit || charged(card, limit) + bytes <= limit->hard;
}

uint64_t cgroups_reserve(const struct sim_card *card, const struct row *row) {
    uint64_t bytes = 0;
    struct cgroup_limit *limits = state->limits[card->number];
    for (struct cgroup_limit *each = limits; each < limits + MOST_CGROUPS && each->cgroup; each++) {
        if (!each->soft || each == nearest_limit(card, &row->lineage)) continue;
        uint64_t used = charged(card, each);
        bytes += each->soft > used ? each->soft - used : 0;
    }
    return bytes;
}

static bool has_controller(const char *path) {
    char control[PATH_MAX], text[512] = "";
    snprintf(control, sizeof control, "%s/../cgroup.subtree_control", path);
    FILE *file = fopen(control, "re");
    bool read = file && fgets(text, sizeof text, file);
    if (file) fclose(file);
    return read && (strstr(text, "misc") || strstr(text, "dmem"));
}

enum sim_cgroup_result sim_set_cgroup_limit(const struct sim_card *card, const char *path,
                                            uint64_t soft, uint64_t hard) {
    uint64_t cgroup = cgroup_at(path);
    if (!cgroup) return SIM_NO_CGROUP;
    if (!has_controller(path)) return SIM_NOT_LIMITED; /* which refuses the root too */
    clear_dead_rows();
    lock_state();
    struct cgroup_limit *entry = entry_for(card, cgroup);
    bool fits = entry && (!entry->cgroup || charged(card, entry) <= hard);
    if (fits) {
        bool is_new = !entry->cgroup;
        entry->soft = soft;
        entry->hard = hard;
        entry->cgroup = cgroup;
        for (struct row *row = state->rows; is_new && row < state->rows + state->rows_used; row++)
            if (nearest_limit(card, &row->lineage) == entry)
                row->uncounted[card->number] = row->bytes[card->number][SIM_DEVICE];
    }
    unlock_state();
    return fits ? SIM_CGROUP_OK : SIM_REFUSED;
}

enum sim_cgroup_result sim_get_cgroup_limit(const struct sim_card *card, const char *path,
                                            uint64_t *soft, uint64_t *hard, uint64_t *used) {
    struct lineage lineage;
    read_lineage(path, &lineage);
    if (!lineage.cgroups[0]) return SIM_NO_CGROUP;
    struct cgroup_limit *entry = nearest_limit(card, &lineage);
    if (!entry) return SIM_NOT_LIMITED;
    clear_dead_rows();
    *soft = entry->soft;
    *hard = entry->hard;
    *used = charged(card, entry);
    return SIM_CGROUP_OK;
}

#include "files/activity_file.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define VERSION 1
#define ENTRY_PREFIX "gpuslice-tenant."
#define UNTRUSTED (O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY)
/* A folder's time is coarse, so a second change soon after the first may not move it. */
#define SETTLING (2 * SECOND)
#define PATH_SIZE (sizeof limits()->usage_path + sizeof "neighbours")

static struct activity_file *own_file; /* NULL until it can be written */
static struct stat own_identity;
static char own_path[PATH_SIZE], folder_path[PATH_SIZE];

/* fstatat is a symbol only from glibc 2.33 on. An empty path means the descriptor itself. */
static bool identify(int at, const char *path, struct stat *status) {
    return syscall(SYS_newfstatat, at, path, status, *path ? 0 : AT_EMPTY_PATH) == 0;
}

static bool beside_usage(const char *name, char path[PATH_SIZE]) {
    const char *usage = limits()->usage_path;
    int stem = (int)strlen(usage) - (int)strlen("usage");
    return stem > 0 && strcmp(usage + stem, "usage") == 0 &&
           snprintf(path, PATH_SIZE, "%.*s%s", stem, usage, name) > 0;
}

/* The first write gives the file its page, for lack of which a store would raise SIGBUS. */
static void map_own(int file) {
    uint64_t version = VERSION;
    if (pwrite(file, &version, sizeof version, 0) != sizeof version) return;
    if (own_identity.st_size < (off_t)sizeof *own_file && ftruncate(file, sizeof *own_file)) return;
    void *mapped = mmap(NULL, sizeof *own_file, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped != MAP_FAILED) own_file = mapped;
}

/* A neighbour may have a lease on the file, or have filled the folder, so this is tried again. */
static void open_own(void) {
    int file = own_file ? -1 : open(own_path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    if (file >= 0) map_own(file), close(file);
}

bool activity_open(void) {
    return beside_usage("activity", own_path) && beside_usage("neighbours", folder_path) &&
           identify(AT_FDCWD, own_path, &own_identity);
}

void activity_publish(int card, struct activity activity) {
    if (own_file) own_file->cards[card] = activity;
}

struct activity activity_of(const struct neighbour *neighbour) {
    struct activity_file read;
    bool whole = pread(neighbour->file, &read, sizeof read, 0) == sizeof read;
    return whole && read.version == VERSION ? read.cards[neighbour->position]
                                            : (struct activity){0};
}

static bool is_same(const struct neighbour *neighbour, const struct stat *status) {
    return neighbour->device == status->st_dev && neighbour->inode == status->st_ino;
}

static int number_of(const char *digits) {
    int number = 0;
    while (*digits) number = number * 10 + *digits++ - '0';
    return number;
}

/* The name is PREFIX ID.POSITION.UUID.SHARE. */
static bool parse_entry(char *name, struct neighbour *into) {
    if (strncmp(name, ENTRY_PREFIX, strlen(ENTRY_PREFIX)) != 0) return false;
    char *rest = name + strlen(ENTRY_PREFIX), *fields[4];
    for (int at = 0; at < 4; at++) {
        if (!(fields[at] = strsep(&rest, "."))) return false;
        size_t length = strlen(fields[at]);
        if (at % 2 && (length > 3 || strspn(fields[at], "0123456789") != length)) return false;
    }
    *into = (struct neighbour){.position = number_of(fields[1]),
                               .card = card_with_uuid(fields[2]),
                               .share = number_of(fields[3])};
    return !rest && into->position < MOST_CARDS && into->card != NOT_GRANTED && into->share <= 100;
}

/* A daemon closes all its descriptors, and the number may by now be its log's. */
static bool is_open(const struct neighbour *neighbour) {
    struct stat status;
    return identify(neighbour->file, "", &status) && is_same(neighbour, &status);
}

/* False if it should be tried again, as when its holder has a lease on the file. */
static bool enter(struct roster *roster, int folder, const char *name, bool *listed) {
    char fields[sizeof(struct dirent)];
    struct neighbour found;
    struct stat status;
    if (!parse_entry(strcpy(fields, name), &found)) return true;
    found.file = openat(folder, name, UNTRUSTED);
    if (found.file < 0) return false;
    bool regular = identify(found.file, "", &status) && S_ISREG(status.st_mode);
    found.device = status.st_dev, found.inode = status.st_ino;
    int at = 0;
    while (regular && at < roster->count &&
           !(is_same(&roster->neighbours[at], &status) && roster->neighbours[at].card == found.card))
        at++;
    bool ours = regular && is_same(&found, &own_identity);
    if (ours) roster->own_share[found.card] = found.share;
    if (!regular || ours || at == MOST_NEIGHBOURS) return close(found.file), true;
    struct neighbour *place = &roster->neighbours[at];
    if (at < roster->count && place->file != found.file && is_open(place)) close(place->file);
    if (at == roster->count) roster->count++;
    *place = found;
    return listed[at] = true;
}

void roster_refresh(struct roster *roster) {
    struct stat status;
    open_own();
    if (!identify(AT_FDCWD, folder_path, &status)) return;
    int64_t changed_at = status.st_mtim.tv_sec * SECOND + status.st_mtim.tv_nsec;
    DIR *folder = changed_at == roster->changed_at ? NULL : opendir(folder_path);
    if (!folder) return;
    bool listed[MOST_NEIGHBOURS] = {0}, complete = !is_within(changed_at, SETTLING, time_of_day());
    for (struct dirent *each; (each = readdir(folder));)
        complete &= enter(roster, dirfd(folder), each->d_name, listed);
    closedir(folder);
    int kept = 0;
    for (int at = 0; at < roster->count; at++) {
        if (listed[at])
            roster->neighbours[kept++] = roster->neighbours[at];
        else if (is_open(&roster->neighbours[at]))
            close(roster->neighbours[at].file);
    }
    roster->count = kept;
    roster->changed_at = complete ? changed_at : 0;
}

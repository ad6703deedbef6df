#include "usage_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "limits_file.h"

#define VERSION 1
#define SLOT_COUNT 1024

struct slot {
    _Atomic uint64_t device[MOST_CARDS], managed[MOST_CARDS];
};

/* All zeros is a valid empty file. Slot n's lock is on byte n. */
struct usage {
    _Atomic uint64_t version;
    _Atomic uint64_t slots_used;
    _Atomic uint64_t context_size[MOST_CARDS];
    _Alignas(256) struct slot slots[SLOT_COUNT];
};

static struct usage *usage;
static int file = -1; /* never closed: closing any descriptor of the file would drop our lock */
static int own_slot = -1;
static const char *file_path;
static struct stat identity;

/* fstat is a symbol only from glibc 2.33 on. */
static bool identify(struct stat *status) { return syscall(SYS_fstat, file, status) == 0; }

static bool open_file(void) {
    file = open(file_path, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    return file >= 0;
}

/* A daemon closes all its descriptors, and the number may by now be its log's. */
static bool still_open(void) {
    struct stat now;
    return (identify(&now) && now.st_dev == identity.st_dev && now.st_ino == identity.st_ino) ||
           open_file();
}

static const char *map_file(void) {
    if (!open_file() || !identify(&identity)) return strerror(errno);
    if (identity.st_size < (off_t)sizeof *usage && ftruncate(file, sizeof *usage) != 0)
        return strerror(errno);
    struct usage *mapped = mmap(NULL, sizeof *usage, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) return strerror(errno);
    uint64_t version = 0;
    if (!atomic_compare_exchange_strong(&mapped->version, &version, VERSION) && version != VERSION)
        return "its format version is not 1";
    usage = mapped;
    return NULL;
}

bool usage_open(const char *path) {
    file_path = path;
    const char *problem = map_file();
    if (problem) complain("no GPU can be used, because of the usage file %s: %s", path, problem);
    return !problem;
}

static bool set_lock(int slot, short type) {
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1};
    return fcntl(file, F_SETLK, &lock) == 0;
}

static int slots_used(void) {
    uint64_t count = usage->slots_used;
    return count < SLOT_COUNT ? (int)count : SLOT_COUNT;
}

static void clear(struct slot *slot) {
    for (int card = 0; card < MOST_CARDS; card++) slot->device[card] = slot->managed[card] = 0;
}

static bool is_clear(struct slot *slot) {
    for (int card = 0; card < MOST_CARDS; card++)
        if (slot->device[card] || slot->managed[card]) return false;
    return true;
}

bool usage_claim_slot(void) {
    if (own_slot < 0 && !still_open()) {
        complain("the usage file %s cannot be opened again: %s", file_path, strerror(errno));
        return false;
    }
    for (int slot = 0; own_slot < 0 && slot < SLOT_COUNT; slot++) {
        if (!set_lock(slot, F_WRLCK)) continue;
        clear(&usage->slots[slot]);
        uint64_t used = usage->slots_used;
        while (used <= (uint64_t)slot &&
               !atomic_compare_exchange_weak(&usage->slots_used, &used, (uint64_t)slot + 1))
            continue;
        own_slot = slot;
    }
    if (own_slot < 0) complain("this workload already has %d processes using CUDA", SLOT_COUNT);
    return own_slot >= 0;
}

void usage_forget_slot(void) { own_slot = -1; }

void usage_publish(int card, uint64_t device_bytes, uint64_t managed_bytes) {
    if (own_slot < 0) return;
    usage->slots[own_slot].device[card] = device_bytes;
    usage->slots[own_slot].managed[card] = managed_bytes;
}

uint64_t usage_total(int card) {
    uint64_t total = 0;
    for (int slot = slots_used() - 1; slot >= 0; slot--)
        total += usage->slots[slot].device[card] + usage->slots[slot].managed[card];
    return total;
}

/* Whoever can take a slot's lock knows that its process is dead and that nobody is moving in. */
void usage_clear_dead(void) {
    if (!still_open()) return;
    for (int slot = slots_used() - 1; slot >= 0; slot--) {
        if (slot == own_slot || is_clear(&usage->slots[slot]) || !set_lock(slot, F_WRLCK)) continue;
        clear(&usage->slots[slot]);
        set_lock(slot, F_UNLCK);
    }
}

uint64_t usage_context_size(int card) { return usage->context_size[card]; }

void usage_set_context_size(int card, uint64_t bytes) { usage->context_size[card] = bytes; }

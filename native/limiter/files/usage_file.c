#include "files/usage_file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "process/process.h"

#define VERSION 1

struct usage *usage;
static _Atomic uint64_t work_without_file;
_Atomic uint64_t *_Atomic usage_work = &work_without_file;
static int file = -1; /* never closed: closing any descriptor of the file would drop our lock */
static const char *file_path;
static struct stat identity;

struct membership {
    pthread_mutex_t lock; /* POSIX locks do not keep our own threads apart */
    atomic_int slot_plus_one;
};
OWN_STATE(struct membership, own)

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
    madvise(mapped, sizeof *usage, MADV_RANDOM); /* most of it is never used */
    uint64_t version = 0;
    if (!atomic_compare_exchange_strong(&mapped->version, &version, VERSION) && version != VERSION)
        return "its format version is not 1";
    uint64_t none = 0;
    atomic_compare_exchange_strong(&mapped->work, &none, 1);
    usage = mapped;
    usage_work = &mapped->work;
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

int usage_slots(void) {
    uint64_t count = usage->slots_used;
    return count < SLOT_COUNT ? (int)count : SLOT_COUNT;
}

int usage_own_slot(void) { return own()->slot_plus_one - 1; }

static void clear(int slot) {
    for (int card = 0; card < limits()->card_count; card++) {
        struct tab *tab = &usage->tabs[card][slot];
        tab->activity = (tab->activity | (ONE_CHANGE - 1)) + 1;
        tab->claim = usage->counts[slot].device[card] = usage->counts[slot].managed[card] = 0;
        tab->correction = 0;
        tab->settled = tab->doubts;
    }
}

static bool is_clear(int slot) {
    for (int card = 0; card < limits()->card_count; card++) {
        struct tab *tab = &usage->tabs[card][slot];
        if (usage->counts[slot].device[card] || usage_of(slot, card) || tab->claim ||
            CALLS_UNDER_WAY(tab->activity) || tab->doubts != tab->settled)
            return false;
    }
    return true;
}

static void claim_slot(void) {
    if (!still_open()) {
        complain("the usage file %s cannot be opened again: %s", file_path, strerror(errno));
        return;
    }
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        if (!set_lock(slot, F_WRLCK)) continue;
        if (usage->ended) {
            set_lock(slot, F_UNLCK);
            complain(JOB_HAS_ENDED);
            return;
        }
        clear(slot);
        uint64_t used = usage->slots_used;
        while (used <= (uint64_t)slot &&
               !atomic_compare_exchange_weak(&usage->slots_used, &used, (uint64_t)slot + 1))
            continue;
        own()->slot_plus_one = slot + 1;
        return;
    }
    complain("this workload already has %d processes using CUDA", SLOT_COUNT);
}

int usage_join(void) {
    if (usage_own_slot() < 0) {
        pthread_mutex_lock(&own()->lock);
        if (usage_own_slot() < 0) claim_slot();
        pthread_mutex_unlock(&own()->lock);
    }
    return usage_own_slot();
}

/* Whoever can take a slot's lock knows that its process is dead and that nobody is moving in. */
static pid_t visit(int slot) {
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1};
    if (fcntl(file, F_GETLK, &lock) != 0) return 0;
    if (lock.l_type != F_UNLCK) return lock.l_pid > 0 ? lock.l_pid : 0;
    if (!is_clear(slot) && set_lock(slot, F_WRLCK)) {
        clear(slot);
        set_lock(slot, F_UNLCK);
    }
    return 0;
}

void usage_find_processes(int count, pid_t *pids) {
    pthread_mutex_lock(&own()->lock);
    bool open = still_open();
    for (int slot = 0; slot < count; slot++)
        pids[slot] = slot == usage_own_slot() ? getpid() : open ? visit(slot) : 0;
    pthread_mutex_unlock(&own()->lock);
}

uint64_t usage_total(int card) {
    uint64_t total = usage->cards[card].outsiders;
    for (int slot = usage_slots() - 1; slot >= 0; slot--) total += usage_of(slot, card);
    return total;
}

/* A write to the mapping wakes nobody, but a new time on the file does. */
void usage_want_reading(void) { utimensat(AT_FDCWD, file_path, NULL, 0); }

void usage_note_peak(int card) {
    uint64_t total = usage_total(card), peak = usage->cards[card].peak;
    while (total > peak && !atomic_compare_exchange_weak(&usage->cards[card].peak, &peak, total))
        continue;
}

/* A process publishes what it takes and then reads its claim. We zero or read the claim and then
 * read what it holds, so one of us always sees the other. */
static uint64_t total_claimed(int card) {
    uint64_t total = usage->cards[card].outsiders;
    for (int slot = usage_slots() - 1; slot >= 0; slot--) {
        uint64_t claim = usage->tabs[card][slot].claim;
        uint64_t held = usage_of(slot, card);
        total += claim > held ? claim : held;
    }
    return total;
}

bool usage_claims_fit(int card, int spared_slot) {
    uint64_t limit = limits()->cards[card].bytes;
    if (limit == NO_LIMIT || total_claimed(card) <= limit) return true;
    for (int slot = usage_slots() - 1; slot >= 0; slot--)
        if (slot != spared_slot) usage->tabs[card][slot].claim = 0;
    return total_claimed(card) <= limit;
}

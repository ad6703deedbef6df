#include "files/limits_file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <unistd.h>

#include "process/environment.h"
#include "process/process.h"
#include "old_glibc.h"

/* Where this exists the environment is not consulted, so it cannot raise a container's limit. */
#define CONTAINER_PATH "/etc/gpuslice/limits"
#define MOST_TEXT 16384
#define MOST_TRIES 8
#define READ (O_RDONLY | O_CLOEXEC | O_NONBLOCK)
#define STAMP_AT (sizeof "gpuslice-limits 3\ncheck " - 1)
_Static_assert(STAMP_AT % sizeof(uint64_t) == 0, "one load must read it whole");

static const char TORN[] = "its check line does not match the rest";

struct reading {
    char text[MOST_TEXT];
    struct limits limits;
    uint64_t stamp; /* 0 before version 3 */
};

struct reader {
    spin_lock lock;
    uint64_t complained_of;
    struct reading reading; /* too large for the stack of any thread */
};
OWN_STATE(struct reader, own)

static const char *path;
static struct limits loaded;
static _Atomic uint64_t loaded_stamp;
static atomic_bool usable;

static const _Atomic uint64_t no_stamp;
const _Atomic uint64_t *_Atomic limits_stamp_place = &no_stamp;

void complain(const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "gpuslice: %s\n", message);
}

static bool parse_bytes(const char *text, uint64_t *bytes) {
    if (strcmp(text, "unknown") == 0) {
        *bytes = NO_LIMIT;
        return true;
    }
    size_t length = strlen(text);
    if (length < 1 || length > 15 || strspn(text, "0123456789") != length) return false;
    for (*bytes = 0; *text; text++) *bytes = *bytes * 10 + (uint64_t)(*text - '0');
    return true;
}

static bool parse_share(struct limits *into, const char *text) {
    uint64_t percent;
    if (!parse_bytes(text, &percent) || percent < 1 || percent > 99) return false;
    into->cards[into->card_count].share = (int)percent;
    into->any_share = true;
    return true;
}

static int find_card(const struct limits *among, const char *uuid) {
    for (int card = 0; card < among->card_count; card++)
        if (strcasecmp(uuid_digits(among->cards[card].uuid), uuid_digits(uuid)) == 0) return card;
    return NOT_GRANTED;
}

static bool parse_card(struct limits *into, char *fields, bool may_have_share) {
    const char *uuid = strsep(&fields, " "), *size = strsep(&fields, " ");
    uint64_t bytes;
    if (into->card_count == MOST_CARDS || !size || !parse_bytes(size, &bytes)) return false;
    if (fields && !(may_have_share && parse_share(into, fields))) return false;
    if (strlen(uuid_digits(uuid)) != UUID_DIGITS || find_card(into, uuid) != NOT_GRANTED)
        return false;
    strcpy(into->cards[into->card_count].uuid, uuid);
    into->cards[into->card_count++].bytes = bytes;
    return true;
}

static char *after(const char *keyword, char *line) {
    return line && strncmp(line, keyword, strlen(keyword)) == 0 ? line + strlen(keyword) : NULL;
}

static bool parse_path(const char *text, char into[sizeof loaded.usage_path]) {
    return text && *text == '/' && strlen(text) < sizeof loaded.usage_path && strcpy(into, text);
}

static uint32_t crc32_of(const char *text) {
    uint32_t sum = UINT32_MAX;
    for (; *text; text++) {
        sum ^= (unsigned char)*text;
        for (int bit = 0; bit < 8; bit++) sum = sum >> 1 ^ (sum & 1 ? 0xedb88320 : 0);
    }
    return ~sum;
}

static bool parse_check(char **text, uint64_t *stamp) {
    const char *digits = after("check ", strsep(text, "\n"));
    if (!digits || !*text) return false;
    char wanted[sizeof *stamp + 1];
    snprintf(wanted, sizeof wanted, "%08x", crc32_of(*text));
    memcpy(stamp, wanted, sizeof *stamp);
    return strcmp(digits, wanted) == 0;
}

/* Returns what is wrong, or NULL. The `end` line is there to catch a file that was cut short. */
static const char *parse(char *text, struct reading *found) {
    struct limits *into = &found->limits;
    const char *digit = after("gpuslice-limits ", strsep(&text, "\n"));
    if (!digit) return "it is not a limits file";
    if (*digit < '1' || *digit > '3' || digit[1]) return "its format version is not 1, 2 or 3";
    int version = *digit - '0';
    if (version > 2 && !parse_check(&text, &found->stamp)) return TORN;
    if (!parse_path(after("usage ", strsep(&text, "\n")), into->usage_path))
        return "its usage line is wrong";
    char *line = strsep(&text, "\n"), *fields;
    if (version > 1 && (fields = after("readings ", line))) {
        if (!parse_path(fields, into->readings_path)) return "its readings line is wrong";
        line = strsep(&text, "\n");
    }
    into->burst = version > 1 && line && strcmp(line, "burst") == 0;
    if (into->burst) line = strsep(&text, "\n");
    for (; (fields = after("card ", line)); line = strsep(&text, "\n"))
        if (!parse_card(into, fields, version > 1)) return "a card line is wrong";
    if (text && version > 2) text += strspn(text, "\n"); /* it never gets shorter */
    if (!line || strcmp(line, "end") != 0 || (text && *text)) return "it does not end with `end`";
    return into->card_count ? NULL : "it names no card";
}

static const char *read_once(int file, struct reading *found) {
    *found = (struct reading){0};
    ssize_t length = pread(file, found->text, sizeof found->text, 0);
    if (length < 0) return strerror(errno);
    if ((size_t)length == sizeof found->text || strlen(found->text) != (size_t)length)
        return "it is not a limits file";
    return parse(found->text, found);
}

/* A read can overlap a rewrite, and then fails the checksum. */
static const char *read_whole(int file, struct reading *found) {
    const char *problem = file < 0 ? strerror(errno) : read_once(file, found);
    for (int tries = 0; problem == TORN && tries < MOST_TRIES; tries++) {
        pause_for(MILLISECOND / 10 << tries);
        problem = read_once(file, found);
    }
    return problem;
}

static const char *map_stamp(int file) {
    char *start = mmap(NULL, STAMP_AT + sizeof(uint64_t), PROT_READ, MAP_SHARED, file, 0);
    if (start == MAP_FAILED) return strerror(errno);
    limits_stamp_place = (const void *)(start + STAMP_AT);
    return NULL;
}

static void load(void) {
    path = environment_limits_path();
    bool in_container = !path || access(CONTAINER_PATH, F_OK) == 0;
    if (in_container) path = CONTAINER_PATH;
    struct reading *found = &own()->reading;
    int file = open(path, READ);
    const char *problem = read_whole(file, found);
    if (!problem && found->stamp) problem = map_stamp(file);
    if (file >= 0) close(file);
    if (problem && strstr(path, "/gpuslice-run-") && access(path, F_OK) != 0 && errno == ENOENT)
        complain(JOB_HAS_ENDED);
    else if (problem)
        complain("no GPU can be used, because of the limits file %s: %s", path, problem);
    loaded = found->limits;
    loaded.in_container = in_container;
    loaded_stamp = found->stamp;
    usable = !problem;
}

static const char *take_sizes(const struct reading *found) {
    const struct limits *now = &found->limits;
    bool same_cards = now->card_count == loaded.card_count;
    for (int card = 0; same_cards && card < now->card_count; card++)
        same_cards = find_card(&loaded, now->cards[card].uuid) == card;
    if (!same_cards) return "it names other cards now";
    for (int card = 0; card < now->card_count; card++) {
        loaded.cards[card].bytes = now->cards[card].bytes;
        loaded.cards[card].share = now->cards[card].share;
    }
    loaded.any_share = now->any_share;
    loaded.burst = now->burst;
    loaded_stamp = found->stamp;
    return NULL;
}

static RARE void load_again(void) {
    int before = errno;
    take_spin_lock(&own()->lock);
    uint64_t stamp = limits_stamp();
    if (stamp != loaded_stamp) {
        int file = open(path, READ);
        const char *problem = read_whole(file, &own()->reading);
        if (file >= 0) close(file);
        if (!problem) problem = take_sizes(&own()->reading);
        if (problem && own()->complained_of != stamp)
            complain("nothing can be allocated, because of the limits file %s: %s", path, problem);
        if (problem) own()->complained_of = stamp;
    }
    drop_spin_lock(&own()->lock);
    errno = before;
}

uint64_t limits_refresh(void) {
    if (usable && limits_stamp() != loaded_stamp) load_again();
    return loaded_stamp;
}

const struct limits *limits(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return usable ? &loaded : NULL;
}

const char *uuid_digits(const char *uuid) {
    return strncasecmp(uuid, UUID_PREFIX, strlen(UUID_PREFIX)) ? uuid : uuid + strlen(UUID_PREFIX);
}

int card_with_uuid(const char *uuid) { return find_card(&loaded, uuid); }

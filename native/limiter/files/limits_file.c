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
#include <unistd.h>

#include "process/environment.h"
#include "old_glibc.h"

/* Where this exists the environment is not consulted, so it cannot raise a container's limit. */
#define CONTAINER_PATH "/etc/gpuslice/limits"
#define MOST_TEXT 16384

static struct limits loaded;
static bool usable;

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

static bool parse_share(const char *text, int *share) {
    uint64_t percent;
    if (!parse_bytes(text, &percent) || percent < 1 || percent > 99) return false;
    *share = (int)percent;
    return loaded.any_share = true;
}

static bool parse_card(char *fields, bool may_have_share) {
    const char *uuid = strsep(&fields, " "), *bytes = strsep(&fields, " ");
    if (loaded.card_count == MOST_CARDS || !bytes) return false;
    if (fields && !(may_have_share && parse_share(fields, &loaded.cards[loaded.card_count].share)))
        return false;
    if (strlen(uuid_digits(uuid)) != UUID_DIGITS || card_with_uuid(uuid) != NOT_GRANTED)
        return false;
    strcpy(loaded.cards[loaded.card_count].uuid, uuid);
    return parse_bytes(bytes, &loaded.cards[loaded.card_count++].bytes);
}

static char *after(const char *keyword, char *line) {
    return line && strncmp(line, keyword, strlen(keyword)) == 0 ? line + strlen(keyword) : NULL;
}

static bool parse_path(const char *text, char path[sizeof loaded.usage_path]) {
    return text && *text == '/' && strlen(text) < sizeof loaded.usage_path && strcpy(path, text);
}

/* Returns what is wrong, or NULL. The `end` line is there to catch a file that was cut short. */
static const char *parse(char *text) {
    const char *version = after("gpuslice-limits ", strsep(&text, "\n"));
    if (!version) return "it is not a limits file";
    bool second = strcmp(version, "2") == 0;
    if (!second && strcmp(version, "1") != 0) return "its format version is not 1 or 2";
    if (!parse_path(after("usage ", strsep(&text, "\n")), loaded.usage_path))
        return "its usage line is wrong";
    char *line = strsep(&text, "\n"), *fields;
    if (second && (fields = after("readings ", line))) {
        if (!parse_path(fields, loaded.readings_path)) return "its readings line is wrong";
        line = strsep(&text, "\n");
    }
    loaded.burst = second && line && strcmp(line, "burst") == 0;
    if (loaded.burst) line = strsep(&text, "\n");
    for (; (fields = after("card ", line)); line = strsep(&text, "\n"))
        if (!parse_card(fields, second)) return "a card line is wrong";
    if (!line || strcmp(line, "end") != 0 || (text && *text)) return "it does not end with `end`";
    return loaded.card_count ? NULL : "it names no card";
}

static const char *read_file(const char *path) {
    static char text[MOST_TEXT];
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t length = file < 0 ? -1 : read(file, text, sizeof text);
    int failure = errno;
    if (file >= 0) close(file);
    if (length < 0) return strerror(failure);
    if ((size_t)length == sizeof text || strlen(text) != (size_t)length)
        return "it is not a limits file";
    return parse(text);
}

static void load(void) {
    const char *path = environment_limits_path();
    loaded.in_container = !path || access(CONTAINER_PATH, F_OK) == 0;
    if (loaded.in_container) path = CONTAINER_PATH;
    const char *problem = read_file(path);
    if (problem && strstr(path, "/gpuslice-run-") && access(path, F_OK) != 0 && errno == ENOENT)
        complain(JOB_HAS_ENDED);
    else if (problem)
        complain("no GPU can be used, because of the limits file %s: %s", path, problem);
    usable = !problem;
}

const struct limits *limits(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return usable ? &loaded : NULL;
}

const char *uuid_digits(const char *uuid) {
    return strncasecmp(uuid, UUID_PREFIX, strlen(UUID_PREFIX)) ? uuid : uuid + strlen(UUID_PREFIX);
}

int card_with_uuid(const char *uuid) {
    for (int card = 0; card < loaded.card_count; card++)
        if (strcasecmp(uuid_digits(loaded.cards[card].uuid), uuid_digits(uuid)) == 0) return card;
    return NOT_GRANTED;
}

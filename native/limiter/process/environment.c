#include "process/environment.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "old_glibc.h"

#define OURS "GPUSLICE_"
#define LIMITS OURS "LIMITS="
#define MOST_KEPT 32

/* Copies, since a program that sets its title overwrites the originals. */
static struct {
    char *limits, *others[MOST_KEPT];
    struct search_list {
        const char *name, *first;
    } lists[2];
} kept = {.lists = {{"LD_PRELOAD=", NULL}, {"LD_LIBRARY_PATH=", NULL}}};
#define LIST_COUNT (sizeof kept.lists / sizeof *kept.lists)

static bool has_name_of(const char *entry, const char *other) {
    return strncmp(entry, other, strcspn(other, "=") + 1) == 0;
}

/* The last, as the loader takes it. */
static const char *value_in(char *const *entries, const char *name) {
    const char *value = NULL;
    for (; entries && *entries; entries++)
        if (has_name_of(*entries, name)) value = *entries + strcspn(name, "=") + 1;
    return value;
}

static void keep(void) {
    Dl_info library;
    const char *limits = value_in(environ, LIMITS);
    if (!limits || !dladdr(&kept, &library)) return;
    int count = 0;
    for (char **entry = environ; *entry && count < MOST_KEPT - 1; entry++)
        if (strncmp(*entry, OURS, strlen(OURS)) == 0 && !has_name_of(*entry, LIMITS) &&
            (kept.others[count] = strdup(*entry)))
            count++;
    kept.lists[0].first = library.dli_fname;
    kept.lists[1].first = value_in(kept.others, OURS "LIBRARY_PATH=");
    kept.limits = strdup(limits - strlen(LIMITS));
}

/* Another library's constructor may run before ours, and call us. */
__attribute__((constructor)) static void keep_once(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, keep);
}

const char *environment_limits_path(void) {
    keep_once();
    return kept.limits ? kept.limits + strlen(LIMITS) : NULL;
}

static bool lacks_first(const struct search_list *list, const char *value) {
    if (!list->first) return false;
    size_t length = strlen(list->first);
    return !value || strncmp(value, list->first, length) != 0 || !strchr(": ", value[length]);
}

static size_t most_entries(char *const *given) {
    size_t count = 0;
    while (given && given[count]) count++;
    return count + 1 + MOST_KEPT + LIST_COUNT;
}

size_t environment_room(char *const *given) {
    const char *path = environment_limits_path(), *theirs = path ? value_in(given, LIMITS) : NULL;
    if (!path) return 0;
    bool whole = theirs && strcmp(theirs, path) == 0;
    for (char **other = kept.others; *other; other++) whole &= value_in(given, *other) != NULL;
    size_t text = 0;
    for (const struct search_list *list = kept.lists; list < kept.lists + LIST_COUNT; list++) {
        const char *value = value_in(given, list->name);
        if (lacks_first(list, value))
            text += strlen(list->name) + strlen(list->first) + strlen(value ? value : "") + 2;
    }
    /* Under another root the loader could only complain. */
    if ((whole && !text) || access(kept.lists[0].first, R_OK) != 0) return 0;
    return most_entries(given) * sizeof(char *) + text;
}

char **environment_for_child(char *const *given, void *room) {
    char **entries = room, **end = entries, *text = (char *)(entries + most_entries(given));
    *end++ = kept.limits;
    for (const struct search_list *list = kept.lists; list < kept.lists + LIST_COUNT; list++) {
        const char *value = value_in(given, list->name);
        if (!lacks_first(list, value)) continue;
        text = stpcpy(stpcpy(*end++ = text, list->name), list->first);
        if (value && *value) text = stpcpy(stpcpy(text, ":"), value);
        text++;
    }
    char **replaced = end;
    for (char **other = kept.others; *other; other++)
        if (!value_in(given, *other)) *end++ = *other;
    for (; given && *given; given++) {
        char **ours = entries;
        while (ours < replaced && !has_name_of(*given, *ours)) ours++;
        if (ours == replaced) *end++ = *given;
    }
    *end = NULL;
    return entries;
}

/* AddressSanitizer refuses to start behind any preload, unless this tells it otherwise.
 * A program may define its own, so `gpuslice run` says the same in ASAN_OPTIONS. */
__attribute__((visibility("default"), no_sanitize_address, no_sanitize_thread)) const char *
__asan_default_options(void) {
    return "verify_asan_link_order=0";
}

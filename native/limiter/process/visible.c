#include "process/visible.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "files/limits_file.h"
#include "process/environment.h"

#define NAME VISIBLE "="
#define ENTRY_SIZE (sizeof NAME + MOST_CARDS * UUID_SIZE)

enum form { NUMBERS, UUIDS };

static char names[2][MOST_CARDS][UUID_SIZE];
static int card_count;

static bool is_visible(const char *entry) { return strncmp(entry, NAME, strlen(NAME)) == 0; }

static char *const *find(char *const *entries) {
    while (entries && *entries && !is_visible(*entries)) entries++;
    return entries && *entries ? entries : NULL;
}

static int card_named(enum form form, const char *name, size_t length) {
    for (int card = 0; card < card_count; card++)
        if (strlen(names[form][card]) == length && strncmp(names[form][card], name, length) == 0)
            return card;
    return NOT_GRANTED;
}

/* False unless each part is a granted card in the other form. */
static bool translate(const char *entry, enum form to, char translated[ENTRY_SIZE]) {
    char *end = stpcpy(translated, NAME);
    const char *part = entry + strlen(NAME);
    for (int parts = 0; parts < card_count; parts++) {
        size_t length = strcspn(part, ",");
        int card = card_named(to == UUIDS ? NUMBERS : UUIDS, part, length);
        if (card == NOT_GRANTED) break;
        end = stpcpy(end, names[to][card]);
        if (!part[length]) return true;
        *end++ = ',';
        part += length + 1;
    }
    return false;
}

/* In place, since `main` is given this very list. */
__attribute__((constructor)) static void show_numbers(void) {
    const char *cards = environment_limits_path() ? getenv("GPUSLICE_CARDS") : NULL;
    for (; cards && *cards && card_count < MOST_CARDS; card_count++) {
        snprintf(names[NUMBERS][card_count], UUID_SIZE, "%d", card_count);
        snprintf(names[UUIDS][card_count], UUID_SIZE, UUID_PREFIX "%.*s", UUID_DIGITS,
                 uuid_digits(cards));
        cards += strcspn(cards, ",");
        cards += *cards == ',';
    }
    static char numbers[ENTRY_SIZE];
    char **entry = card_count ? (char **)find(environ) : NULL;
    if (entry && translate(*entry, NUMBERS, numbers)) *entry = numbers;
}

static size_t list_size(char *const *given) {
    size_t count = 0;
    while (given && given[count]) count++;
    return (count + 2) * sizeof *given;
}

static char **replaced(char *const *given, char *entry, char **room) {
    char **end = room;
    for (; given && *given; given++) {
        if (!is_visible(*given)) {
            *end++ = *given;
        } else if (entry) {
            *end++ = entry;
            entry = NULL;
        }
    }
    if (entry) *end++ = entry;
    *end = NULL;
    return room;
}

size_t visible_room(char *const *given) {
    char uuids[ENTRY_SIZE];
    char *const *entry = card_count ? find(given) : NULL;
    return entry && translate(*entry, UUIDS, uuids) ? list_size(given) + ENTRY_SIZE : 0;
}

char **visible_for_child(char *const *given, void *room) {
    char *entry = (char *)room + list_size(given);
    translate(*find(given), UUIDS, entry);
    return replaced(given, entry, room);
}

bool visible_set(const char *value) {
    char **given = environ;
    size_t list = list_size(given);
    char *room = malloc(list + (value ? sizeof NAME + strlen(value) : 0));
    if (!room) return false;
    if (value) stpcpy(stpcpy(room + list, NAME), value);
    __atomic_store_n(&environ, replaced(given, value ? room + list : NULL, (char **)room),
                     __ATOMIC_RELEASE);
    return true;
}

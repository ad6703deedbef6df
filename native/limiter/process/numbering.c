#include "process/numbering.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "files/limits_file.h"
#include "process/process.h"
#include "process/visible.h"

struct numbering {
    pthread_mutex_t lock; /* not held in the driver, which may wait for the loader's lock */
    int callers;
    bool done;
    char *asked; /* the program's own value, or NULL */
    char uuids[(MOST_CARDS + 1) * UUID_SIZE];
};
OWN_STATE(struct numbering, own)

/* As the driver reads an entry: a number, whatever follows it, or the start of just one UUID. */
static int card_named(const char *name, size_t length) {
    char *end;
    long number = strtol(name, &end, 10);
    size_t prefix = strlen(UUID_PREFIX);
    if (strncmp(name, UUID_PREFIX, prefix) != 0)
        return end != name && number >= 0 && number < limits()->card_count ? (int)number
                                                                           : NOT_GRANTED;
    int found = NOT_GRANTED;
    for (int card = 0; length > prefix && card < limits()->card_count; card++) {
        if (strncasecmp(uuid_digits(limits()->cards[card].uuid), name + prefix, length - prefix))
            continue;
        if (found != NOT_GRANTED) return NOT_GRANTED;
        found = card;
    }
    return found;
}

static void append(char *list, int card) {
    sprintf(list + strlen(list), "%s" UUID_PREFIX "%s", *list ? "," : "",
            uuid_digits(limits()->cards[card].uuid));
}

/* The driver stops at the first entry that names no card. A card named twice is left to it. */
static void translate(const char *asked, char *list) {
    int count = limits()->card_count;
    *list = 0;
    for (int card = 0; !asked && card < count; card++) append(list, card);
    for (int entries = 0; asked && *asked && entries <= count; entries++) {
        asked += strspn(asked, " ");
        size_t length = strcspn(asked, ", ");
        int card = card_named(asked, length);
        if (card == NOT_GRANTED) {
            /* -1 is how programs ask for no card. */
            if (length && *asked != '-')
                complain(VISIBLE " names %.*s, which is left out with all that follows: this "
                                 "workload's cards are numbered from 0 to %d",
                         (int)length, asked, count - 1);
            return;
        }
        append(list, card);
        asked += strcspn(asked, ",");
        asked += *asked == ',';
    }
}

static bool show_uuids(struct numbering *state) {
    const char *asked = getenv(VISIBLE);
    state->asked = asked ? strdup(asked) : NULL;
    translate(asked, state->uuids);
    return (state->asked || !asked) && visible_set(state->uuids);
}

/* The program and its children must go on seeing numbers, of which some take int(). */
static void show_own_value(struct numbering *state) {
    const char *now = getenv(VISIBLE);
    if (now && strcmp(now, state->uuids) == 0) visible_set(state->asked);
    free(state->asked);
}

CUresult init_with_granted_cards(unsigned flags) {
    struct numbering *state = own();
    pthread_mutex_lock(&state->lock);
    bool done = state->done, shown = done || state->callers || show_uuids(state);
    if (shown && !done) state->callers++;
    pthread_mutex_unlock(&state->lock);
    if (!shown) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA(cuInit, flags);
    if (done) return result;
    pthread_mutex_lock(&state->lock);
    state->done |= result == CUDA_SUCCESS;
    if (--state->callers == 0) show_own_value(state);
    pthread_mutex_unlock(&state->lock);
    return result;
}

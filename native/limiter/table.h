/* A hash table of what this process holds. Callers provide the locking. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum memory { DEVICE_MEMORY, MANAGED_MEMORY };

struct holding {
    uint64_t key; /* never 0 */
    uint64_t bytes;
    void *context;
    uint32_t sharers; /* of a page, how many small allocations are in it */
    int8_t card;
    uint8_t kind;
};

struct table {
    struct holding *entries;
    size_t capacity, count;
};

/* Makes sure that the next `more` calls of table_add succeed. */
bool table_make_room(struct table *table, size_t more);

/* Pointers into the table last until its next change. */
struct holding *table_add(struct table *table, struct holding holding);
struct holding *table_find(struct table *table, uint64_t key);
void table_remove(struct table *table, struct holding *holding);

/* Removes everything of one context, and shows each entry to `removed` first. */
void table_remove_context(struct table *table, void *context, void removed(const struct holding *));

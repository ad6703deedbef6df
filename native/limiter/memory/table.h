/* A hash table of small structs that start with a uint64_t key, which is never 0.
 * All zeros is an empty table. Callers provide the locking. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct table {
    struct table_entry {
        uint64_t key, rest[3];
    } *entries;
    size_t capacity, count;
};

#define FITS_TABLE(type) _Static_assert(sizeof(type) <= sizeof(struct table_entry), "too large")

/* Pointers into the table last until its next change. */
void *table_find(struct table *table, uint64_t key);

/* The key's entry, which is zeroed if it is new. NULL if the host has no memory. */
void *table_put(struct table *table, uint64_t key);

void table_remove(struct table *table, void *entry);
void table_remove_if(struct table *table, bool unwanted(void *entry, void *argument),
                     void *argument);
void table_clear(struct table *table);

#include "memory/table.h"

#include <stdlib.h>

#include "process/process.h"

static size_t home(const struct table *table, uint64_t key) {
    return (size_t)(((key ^ key >> 21) * 0x9e3779b97f4a7c15ull) >> 32) & (table->capacity - 1);
}

static size_t next(const struct table *table, size_t at) {
    return (at + 1) & (table->capacity - 1);
}

/* The key's entry, or the gap where it belongs. */
static struct table_entry *place_of(const struct table *table, uint64_t key) {
    size_t at = home(table, key);
    while (table->entries[at].key && table->entries[at].key != key) at = next(table, at);
    return &table->entries[at];
}

static RARE bool grow(struct table *table) {
    size_t capacity = table->capacity ? 2 * table->capacity : 64;
    struct table grown = {calloc(capacity, sizeof *grown.entries), capacity, table->count};
    if (!grown.entries) return false;
    for (size_t at = 0; at < table->capacity; at++)
        if (table->entries[at].key) *place_of(&grown, table->entries[at].key) = table->entries[at];
    free(table->entries);
    *table = grown;
    return true;
}

void *table_find(struct table *table, uint64_t key) {
    struct table_entry *entry = table->count ? place_of(table, key) : NULL;
    return entry && entry->key ? entry : NULL;
}

void *table_put(struct table *table, uint64_t key) {
    if (!key || (3 * table->count >= table->capacity && !grow(table))) return NULL;
    struct table_entry *entry = place_of(table, key);
    if (entry->key) return entry;
    *entry = (struct table_entry){.key = key};
    table->count++;
    return entry;
}

/* Later entries move back into the gap, so lookups need no markers for removed ones. */
void table_remove(struct table *table, void *entry) {
    size_t gap = (size_t)((struct table_entry *)entry - table->entries), mask = table->capacity - 1;
    for (size_t at = next(table, gap); table->entries[at].key; at = next(table, at)) {
        if (((at - home(table, table->entries[at].key)) & mask) < ((at - gap) & mask)) continue;
        table->entries[gap] = table->entries[at];
        gap = at;
    }
    table->entries[gap].key = 0;
    table->count--;
}

void table_remove_if(struct table *table, bool unwanted(void *, void *), void *argument) {
    for (size_t at = 0; at < table->capacity; at++)
        while (table->entries[at].key && unwanted(&table->entries[at], argument))
            table_remove(table, &table->entries[at]);
}

void table_clear(struct table *table) {
    free(table->entries);
    *table = (struct table){0};
}

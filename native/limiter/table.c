#include "table.h"

#include <stdlib.h>

static size_t home(const struct table *table, uint64_t key) {
    return (size_t)((key * 0x9e3779b97f4a7c15ull) >> 32) & (table->capacity - 1);
}

static size_t next(const struct table *table, size_t at) { return (at + 1) & (table->capacity - 1); }

bool table_make_room(struct table *table, size_t more) {
    size_t capacity = table->capacity ? table->capacity : 64;
    while (2 * (table->count + more) > capacity) capacity *= 2;
    if (capacity == table->capacity) return true;
    struct table grown = {calloc(capacity, sizeof *grown.entries), capacity, 0};
    if (!grown.entries) return false;
    for (size_t at = 0; at < table->capacity; at++)
        if (table->entries[at].key) table_add(&grown, table->entries[at]);
    free(table->entries);
    *table = grown;
    return true;
}

struct holding *table_add(struct table *table, struct holding holding) {
    size_t at = home(table, holding.key);
    while (table->entries[at].key) at = next(table, at);
    table->entries[at] = holding;
    table->count++;
    return &table->entries[at];
}

struct holding *table_find(struct table *table, uint64_t key) {
    if (!table->count) return NULL;
    for (size_t at = home(table, key); table->entries[at].key; at = next(table, at))
        if (table->entries[at].key == key) return &table->entries[at];
    return NULL;
}

/* Later entries move back into the gap, so lookups need no markers for removed ones. */
void table_remove(struct table *table, struct holding *holding) {
    size_t gap = (size_t)(holding - table->entries), mask = table->capacity - 1;
    for (size_t at = next(table, gap); table->entries[at].key; at = next(table, at)) {
        if (((at - home(table, table->entries[at].key)) & mask) < ((at - gap) & mask)) continue;
        table->entries[gap] = table->entries[at];
        gap = at;
    }
    table->entries[gap].key = 0;
    table->count--;
}

void table_remove_context(struct table *table, void *context, void removed(const struct holding *)) {
    for (size_t at = 0; at < table->capacity; at++)
        while (table->entries[at].key && table->entries[at].context == context) {
            removed(&table->entries[at]);
            table_remove(table, &table->entries[at]);
        }
}

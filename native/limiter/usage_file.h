/* The usage file, through which the processes of one workload add up what they hold.
 *
 * Each process writes only to its own slot, and holds a POSIX lock on one byte for it. The kernel
 * drops that lock however the process ends, so there is nothing a killed process can leave held.
 * Except for usage_open, callers must not overlap within a process. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

bool usage_open(const char *path);

bool usage_claim_slot(void);
void usage_forget_slot(void); /* in a forked child, which inherits no lock */

/* Managed memory is kept apart because the driver's per-process figure leaves it out. */
void usage_publish(int card, uint64_t device_bytes, uint64_t managed_bytes);

/* Includes dead processes until usage_clear_dead has run. */
uint64_t usage_total(int card);
void usage_clear_dead(void);

/* The size of the last context that any of the processes measured, or 0. */
uint64_t usage_context_size(int card);
void usage_set_context_size(int card, uint64_t bytes);

/* The limiter's one thread. It follows who is on the workload's cards, and on a contested card
 * tells them what this process is doing and learns what they are. A program that waits for its
 * kernels makes no call in which that could be done, and a routine launch must not pay for it. */
#pragma once

#include "compute/contention.h"

/* Starts the thread, at the first call in a workload that has a neighbours folder. */
void watcher_start(void);

/* A card is contested if it has several tenants, of which any has a share. */
bool watcher_any_contested(void);
bool watcher_is_contested(int card);

/* The workload's share, which unlike a cap may be 100. */
int watcher_own_share(int card);

/* The rest need the card's timing lock. */

const struct contention *watcher_contention(int card);

/* A launch is waiting or about to be made. `lent` is whether on another owner's time. */
void watcher_note_waiting(int card, int64_t now);
void watcher_note_launch(int card, int64_t now, bool lent);

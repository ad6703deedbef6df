/* A model of this process's queue on a card: how much is left, and how fast it is being done.
 *
 * The processes that have kernels on a card take equal turns. So beside two rivals a third of each
 * moment is ours. Events put the model right as timed kernels end. This is pure. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* How long the queue has had work in all, and our part of that time. */
struct mark {
    int64_t busy, ours;
};

/* All zeros is a valid start. Positions are sums of card time. */
struct queue {
    int64_t at, launched, done;
    struct mark clock, reached; /* now, and when the last timed kernel was seen to have ended */
    float rivals;
    bool timed; /* a timed kernel is still to end */
};

/* Returns the position of the kernel's end. */
int64_t queue_add(struct queue *queue, int64_t duration, int64_t now);

/* The kernel that ends at `position`, and was launched at the mark `launched`, has ended. Returns
 * our part of the time that it ran. */
float queue_reach(struct queue *queue, int64_t position, struct mark launched, int64_t now);

/* It runs down even while a kernel waits for one that is still to be launched. */
int64_t queue_left(struct queue *queue, int64_t now);

void queue_set_rivals(struct queue *queue, float rivals, int64_t now);
void queue_set_timed(struct queue *queue, bool timed, int64_t now);

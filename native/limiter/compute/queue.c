#include "compute/queue.h"

static void advance(struct queue *queue, int64_t now) {
    double sharers = 1 + queue->rivals;
    int64_t ours = (int64_t)((double)(now - queue->at) / sharers);
    int64_t left = queue->launched - queue->done;
    queue->at = now;
    queue->done += ours < left ? ours : left;
    if (!queue->timed && ours > left) ours = left;
    queue->clock.ours += ours;
    queue->clock.busy += (int64_t)((double)ours * sharers);
}

int64_t queue_add(struct queue *queue, int64_t duration, int64_t now) {
    advance(queue, now);
    return queue->launched += duration;
}

float queue_reach(struct queue *queue, int64_t position, struct mark launched, int64_t now) {
    advance(queue, now);
    struct mark began = launched.busy > queue->reached.busy ? launched : queue->reached;
    int64_t busy = queue->clock.busy - began.busy, ours = queue->clock.ours - began.ours;
    queue->done = position;
    queue->reached = queue->clock;
    return ours > 0 ? (float)ours / (float)busy : 1 / (1 + queue->rivals);
}

int64_t queue_left(struct queue *queue, int64_t now) {
    advance(queue, now);
    return queue->launched - queue->done;
}

void queue_set_rivals(struct queue *queue, float rivals, int64_t now) {
    advance(queue, now);
    queue->rivals = rivals;
}

void queue_set_timed(struct queue *queue, bool timed, int64_t now) {
    advance(queue, now);
    queue->timed = timed;
}

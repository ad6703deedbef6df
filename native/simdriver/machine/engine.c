#include <time.h>

#include "machine/state.h"

/* NVML's samples carry the time of day. */
uint64_t sim_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

void sim_sleep(uint64_t nanoseconds) {
    struct timespec pause = {(time_t)(nanoseconds / 1000000000), (long)(nanoseconds % 1000000000)};
    nanosleep(&pause, NULL);
}

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static bool has_work(const struct queue *queue) {
    return queue->owner && queue->done < queue->submitted;
}

static void run_queue(struct queue *queue, uint64_t start, uint64_t work, unsigned sharers) {
    for (; queue->marks_reached < queue->marks_set; queue->marks_reached++) {
        __typeof__(&queue->marks[0]) mark = &queue->marks[queue->marks_reached % KEPT_MARKS];
        if (mark->position > queue->done + work) break;
        mark->time = start + (mark->position - queue->done) * sharers;
    }
    queue->done += work;
}

/* Whose turn an instant falls in is chance, since turns are short and not in step with samples.
 * The draws are seeded by the card's number, and made among the processes in order of arrival. */
static int owner_now(struct engine *engine) {
    int busy[MOST_QUEUES], count = 0;
    for (const struct queue *each = engine->queues; each < engine->queues + engine->queues_used;
         each++) {
        if (!has_work(each)) continue;
        int place = count++;
        for (; place && busy[place - 1] > each->owner; place--) busy[place] = busy[place - 1];
        busy[place] = each->owner;
    }
    if (!count) return sim_machine()->idle_keeps_owner ? engine->last_owner : 0;
    engine->draws += count > 1;
    uint64_t chance = engine->draws * SIM_MOST_CARDS + (uint64_t)(engine - state->engines);
    for (int round = 0; round < 3; round++)
        chance = (chance ^ chance >> 31) * 0x9e3779b97f4a7c15ull;
    return busy[(chance >> 32) % (uint64_t)count];
}

/* Runs until `until`, the end of the sample period or the end of a queue, whichever is first. */
static void run_step(struct engine *engine, uint64_t until) {
    uint64_t start = engine->clock, sample = start / SAMPLE_NS, shortest = UINT64_MAX;
    unsigned sharers = 0;
    for (int at = 0; at < engine->queues_used; at++) {
        struct queue *queue = &engine->queues[at];
        if (!has_work(queue)) continue;
        sharers++;
        shortest = least(shortest, queue->submitted - queue->done);
    }
    uint64_t step = least(until, (sample + 1) * SAMPLE_NS) - start;
    if (sharers) {
        step = least(step, shortest * sharers);
        for (int at = 0; at < engine->queues_used; at++)
            if (has_work(&engine->queues[at])) {
                run_queue(&engine->queues[at], start, step / sharers, sharers);
                engine->last_owner = engine->queues[at].owner;
            }
        engine->busy += step;
    } else if (until - start > 2 * KEPT_SAMPLES * SAMPLE_NS) {
        step = until - start - (KEPT_SAMPLES + 1) * SAMPLE_NS;
    }
    engine->clock += step;
    if (engine->clock / SAMPLE_NS == sample) return;
    engine->samples[sample % KEPT_SAMPLES] = (struct sample){
        (sample + 1) * SAMPLE_NS / 1000,
        (unsigned)((engine->busy * 100 + SAMPLE_NS / 2) / SAMPLE_NS), owner_now(engine)};
    engine->busy = 0;
}

static struct engine *lock_engine(const struct sim_card *card) {
    static _Atomic uint64_t looked_for_dead;
    struct engine *engine = &state->engines[card->number];
    int own = own_row() + 1;
    for (int none = 0, tries = 1; !atomic_compare_exchange_weak(&engine->holder, &none, own);
         tries++) {
        none = 0;
        if (tries > 200) sim_sleep(20000);
        if (tries % 300 == 0) clear_dead_rows();
    }
    uint64_t now = sim_now();
    while (engine->clock < now) run_step(engine, now);
    if (now - looked_for_dead > SAMPLE_NS) {
        looked_for_dead = now;
        clear_dead_rows();
    }
    return engine;
}

static void unlock_engine(struct engine *engine) {
    atomic_store_explicit(&engine->holder, 0, memory_order_release);
}

void engines_forget(int row) {
    for (int card = 0; card < SIM_MOST_CARDS; card++) {
        struct engine *engine = &state->engines[card];
        for (int at = 0; at < engine->queues_used; at++)
            if (engine->queues[at].owner == row + 1) engine->queues[at].owner = 0;
        for (int at = 0; engine->queues_used && at < KEPT_SAMPLES; at++)
            if (engine->samples[at].owner == row + 1) engine->samples[at].owner = 0;
        if (engine->last_owner == row + 1) engine->last_owner = 0;
        if (engine->holder == row + 1) engine->holder = 0;
    }
}

static struct queue *queue_of(struct engine *engine, int row) {
    for (int at = 0; at < engine->queues_used; at++)
        if (engine->queues[at].owner == row + 1) return &engine->queues[at];
    return NULL;
}

static struct queue *new_queue(struct engine *engine) {
    struct queue *queue = queue_of(engine, -1);
    if (!queue && engine->queues_used < MOST_QUEUES) queue = &engine->queues[engine->queues_used++];
    if (!queue) return NULL;
    queue->submitted = queue->done = queue->marks_set = queue->marks_reached = 0;
    queue->owner = own_row() + 1;
    return queue;
}

bool engine_submit(const struct sim_card *card, uint64_t nanoseconds) {
    struct engine *engine = lock_engine(card);
    struct queue *queue = queue_of(engine, own_row());
    if (!queue) queue = new_queue(engine);
    if (queue) queue->submitted += nanoseconds;
    unlock_engine(engine);
    return queue;
}

struct mark engine_mark(const struct sim_card *card) {
    for (;; sim_sleep(100000)) {
        struct engine *engine = lock_engine(card);
        struct queue *queue = queue_of(engine, own_row());
        struct mark mark = {.time = engine->clock};
        bool waits = queue && has_work(queue);
        bool full = waits && queue->marks_set - queue->marks_reached >= KEPT_MARKS / 2;
        if (waits && !full) {
            mark = (struct mark){.number = queue->marks_set};
            queue->marks[mark.number % KEPT_MARKS].position = queue->submitted;
            queue->marks_set++;
        }
        unlock_engine(engine);
        if (!full) return mark;
    }
}

uint64_t engine_time_to(const struct sim_card *card, struct mark *mark) {
    if (mark->time) return 0;
    struct engine *engine = lock_engine(card);
    struct queue *queue = queue_of(engine, own_row());
    uint64_t remaining = 0;
    if (!queue) {
        mark->time = engine->clock;
    } else if (mark->number >= queue->marks_reached) {
        remaining = queue->marks[mark->number % KEPT_MARKS].position - queue->done;
    } else {
        bool overwritten = queue->marks_set - mark->number > KEPT_MARKS;
        mark->time =
            queue->marks[(overwritten ? queue->marks_set : mark->number) % KEPT_MARKS].time;
    }
    unlock_engine(engine);
    return remaining;
}

unsigned engine_samples(const struct sim_card *card, uint64_t since,
                        struct sample found[KEPT_SAMPLES]) {
    struct engine *engine = lock_engine(card);
    unsigned count = 0;
    for (uint64_t at = engine->clock / SAMPLE_NS, end = at + KEPT_SAMPLES; at < end; at++)
        if (engine->samples[at % KEPT_SAMPLES].microseconds > since)
            found[count++] = engine->samples[at % KEPT_SAMPLES];
    unlock_engine(engine);
    return count;
}

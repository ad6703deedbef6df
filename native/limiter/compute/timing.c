#include "compute/timing.h"

#include <pthread.h>
#include <stdlib.h>

#include "compute/budget.h"
#include "compute/queue.h"
#include "memory/account.h"
#include "memory/table.h"

#define MOST_TIMINGS 128
#define ALWAYS_TIMED_FROM (MILLISECOND / 5)
#define FIRST_TIMINGS 4
#define SLOW_CALL MILLISECOND
#define SHORT_KERNELS_PER_TIMING 32

struct kernel {
    uint64_t key;
    int64_t duration;
    float shortest, longest; /* the longest fades */
    uint16_t timings;
    bool launched, was_slow;
};
FITS_TABLE(struct kernel);

struct timing {
    CUcontext context; /* of the events, which are kept for the next timing */
    CUevent start, end;
    const void *kernel; /* NULL if the result is of no use */
    int64_t charged, began;
    int64_t position;  /* in the queue, of its end */
    struct mark start_mark;
    int64_t on_host; /* of the time between the events, the card may have waited this long for us */
    bool guessed, launching, drop_events;
};

struct card_timings {
    pthread_mutex_t lock;
    struct table kernels;
    struct timing timings[MOST_TIMINGS];
    unsigned oldest, next;
    uint64_t chance;
    struct kernel_times unreported;
    struct queue queue;
};

struct timings {
    struct card_timings cards[MOST_CARDS];
};
OWN_STATE(struct timings, own)

void timing_lock(int card) { pthread_mutex_lock(&own()->cards[card].lock); }
void timing_unlock(int card) { pthread_mutex_unlock(&own()->cards[card].lock); }

static void charge(int card, int64_t elapsed) {
    own()->cards[card].unreported.elapsed += elapsed;
    budget_charge(card, elapsed);
}

static struct kernel *known(int card, const void *kernel) {
    return table_find(&own()->cards[card].kernels, (uintptr_t)kernel);
}

static void learn(struct kernel *kernel, int64_t duration) {
    kernel->duration = duration;
    kernel->longest -= kernel->longest / 16;
    if (duration > kernel->longest) kernel->longest = duration;
    kernel->timings += kernel->timings < FIRST_TIMINGS;
}

bool timing_awaits_first(int card, const void *handle) {
    struct kernel *kernel = known(card, handle);
    return kernel && kernel->launched && !kernel->shortest && kernel->timings < FIRST_TIMINGS &&
           own()->cards[card].oldest != own()->cards[card].next;
}

void timing_assume(int card, const void *handle, int64_t longer_by) {
    struct kernel *kernel = known(card, handle);
    if (kernel) learn(kernel, kernel->duration + longer_by);
}

static void destroy_events(struct timing *timing) {
    if (timing->start) (void)CUDA(cuEventDestroy_v2, timing->start);
    if (timing->end) (void)CUDA(cuEventDestroy_v2, timing->end);
    *timing = (struct timing){0};
}

static bool make_events(struct timing *timing, CUcontext context) {
    if (timing->context == context) return true;
    destroy_events(timing);
    if (CUDA(cuCtxPushCurrent_v2, context) != CUDA_SUCCESS) return false;
    bool made = CUDA(cuEventCreate, &timing->start, 0) == CUDA_SUCCESS &&
                CUDA(cuEventCreate, &timing->end, 0) == CUDA_SUCCESS;
    if (made) timing->context = context;
    (void)CUDA(cuCtxPopCurrent_v2, &context);
    return made;
}

static void settle(int card, const struct timing *timing, int64_t between, float ours) {
    struct kernel *kernel = known(card, timing->kernel);
    int64_t elapsed = (int64_t)((double)(between - timing->on_host) * ours);
    if (timing->on_host) {
        if (elapsed > timing->charged) charge(card, elapsed - timing->charged);
        return;
    }
    charge(card, elapsed - timing->charged);
    if (timing->guessed) own()->cards[card].unreported.shortest += elapsed - timing->charged;
    if (!kernel) return;
    learn(kernel, elapsed);
    if (!kernel->shortest || elapsed < kernel->shortest) kernel->shortest = elapsed ? elapsed : 1;
}

void timing_collect(int card) {
    struct card_timings *all = &own()->cards[card];
    if (all->oldest == all->next) return;
    CUstreamCaptureMode mode = allow_during_capture();
    for (; all->oldest != all->next; all->oldest++) {
        struct timing *timing = &all->timings[all->oldest % MOST_TIMINGS];
        if (timing->launching) break;
        if (!timing->kernel) continue;
        float milliseconds;
        CUresult result = CUDA(cuEventQuery, timing->end);
        if (result == CUDA_ERROR_NOT_READY) break;
        if (result || CUDA(cuEventElapsedTime, &milliseconds, timing->start, timing->end) ||
            milliseconds < 0)
            continue;
        float ours = queue_reach(&all->queue, timing->position, timing->start_mark, steady_time());
        settle(card, timing, (int64_t)(milliseconds * MILLISECOND), ours);
    }
    restore_capture_mode(mode);
    if (all->oldest == all->next) queue_set_timed(&all->queue, false, steady_time());
}

uint64_t timing_chance(int card) {
    uint64_t *chance = &own()->cards[card].chance;
    return (*chance = *chance * 6364136223846793005ull + 1442695040888963407ull) >> 40;
}

/* By chance, so that it cannot fall in step with the program's loop. */
static bool is_due(int card, const struct kernel *kernel) {
    return kernel->timings < FIRST_TIMINGS || kernel->longest >= ALWAYS_TIMED_FROM ||
           timing_chance(card) % SHORT_KERNELS_PER_TIMING == 0;
}

/* A program that launches once and exits would otherwise never pay. */
static void collect_at_exit(void) {
    for (int card = 0; card < limits()->card_count; card++)
        if (pthread_mutex_trylock(&own()->cards[card].lock) == 0) {
            timing_collect(card);
            timing_unlock(card);
        }
}

struct timing *timing_begin(const struct place *place, const void *handle, CUstream stream) {
    static atomic_flag exit_watched = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&exit_watched)) atexit(collect_at_exit);
    struct card_timings *all = &own()->cards[place->card];
    struct kernel *kernel = table_put(&all->kernels, (uintptr_t)handle);
    if (!kernel) return NULL;
    bool due = is_due(place->card, kernel);
    if (due) timing_collect(place->card);
    int64_t now = steady_time();
    int64_t position = queue_add(&all->queue, kernel->duration, now);
    charge(place->card, kernel->duration);
    all->unreported.shortest += kernel->shortest ? (int64_t)kernel->shortest : kernel->duration;

    struct timing *timing = &all->timings[all->next % MOST_TIMINGS];
    if (!due || all->next - all->oldest == MOST_TIMINGS || !make_events(timing, place->context) ||
        CUDA(cuEventRecord, timing->start, stream) != CUDA_SUCCESS)
        return NULL;
    all->next++;
    timing->kernel = handle;
    timing->charged = kernel->duration;
    timing->guessed = !kernel->shortest;
    timing->began = now;
    timing->position = position;
    timing->start_mark = all->queue.clock;
    queue_set_timed(&all->queue, true, now);
    timing->launching = kernel->launched = true;
    return timing;
}

/* A launch may load or compile its kernel while the card, past the first event, waits. Launches
 * that are always slow wait for their kernels, as with CUDA_LAUNCH_BLOCKING: that is card time. */
static int64_t time_on_host(int card, const struct timing *timing, int64_t call) {
    struct kernel *kernel = known(card, timing->kernel);
    if (!kernel) return 0;
    bool is_new = call > SLOW_CALL && !kernel->was_slow;
    kernel->was_slow = call > SLOW_CALL;
    if (!is_new) return 0;
    CUstreamCaptureMode mode = allow_during_capture();
    bool waited = CUDA(cuEventQuery, timing->start) == CUDA_SUCCESS;
    restore_capture_mode(mode);
    return waited ? call : 0;
}

void timing_end(int card, struct timing *timing, CUstream stream, bool launched) {
    bool recorded = launched && CUDA(cuEventRecord, timing->end, stream) == CUDA_SUCCESS;
    int64_t call = steady_time() - timing->began;
    timing_lock(card);
    timing->on_host = recorded ? time_on_host(card, timing, call) : 0;
    if (!launched) charge(card, -timing->charged);
    if (!recorded) timing->kernel = NULL;
    timing->launching = false;
    if (timing->drop_events) destroy_events(timing);
    timing_unlock(card);
}

void timing_drop_events(int card) {
    timing_lock(card);
    timing_collect(card);
    for (struct timing *each = own()->cards[card].timings, *end = each + MOST_TIMINGS; each < end;
         each++) {
        if (each->launching)
            each->drop_events = true;
        else
            destroy_events(each);
    }
    timing_unlock(card);
}

void timing_forget_kernel(const void *handle) {
    for (int card = 0; account_open() && card < limits()->card_count; card++) {
        timing_lock(card);
        struct kernel *kernel = handle ? known(card, handle) : NULL;
        if (kernel) table_remove(&own()->cards[card].kernels, kernel);
        if (!handle) table_clear(&own()->cards[card].kernels);
        timing_unlock(card);
    }
}

int64_t timing_queued(int card) { return queue_left(&own()->cards[card].queue, steady_time()); }

int64_t timing_done(int card) { return own()->cards[card].queue.done; }

bool timing_is_busy(int card) { return own()->cards[card].queue.timed || timing_queued(card) > 0; }

void timing_set_rivals(int card, float rivals) {
    queue_set_rivals(&own()->cards[card].queue, rivals, steady_time());
}

struct kernel_times timing_take_done(int card) {
    struct kernel_times *unreported = &own()->cards[card].unreported, done = *unreported;
    int64_t to_come = timing_queued(card);
    if (to_come >= done.elapsed) return (struct kernel_times){0};
    unreported->shortest =
        (int64_t)((double)done.shortest * (double)to_come / (double)done.elapsed);
    unreported->elapsed = to_come;
    return (struct kernel_times){done.elapsed - to_come, done.shortest - unreported->shortest};
}

#include "timing.h"

#include <pthread.h>
#include <stdlib.h>

#include "account.h"
#include "budget.h"
#include "table.h"

#define MOST_TIMINGS 128
#define ALWAYS_TIMED_FROM (MILLISECOND / 5)
#define FIRST_TIMINGS 4
#define SHORT_KERNELS_PER_TIMING 32

struct kernel {
    uint64_t key;
    int64_t duration, longest; /* the longest fades */
    uint32_t timings;
    bool launched;
};
FITS_TABLE(struct kernel);

struct timing {
    CUcontext context; /* of the events, which are kept for the next timing */
    CUevent start, end;
    const void *kernel; /* NULL if the result is of no use */
    int64_t charged;
    bool launching, drop_events;
};

struct card_timings {
    pthread_mutex_t lock;
    struct table kernels;
    struct timing timings[MOST_TIMINGS];
    unsigned oldest, next;
    uint64_t chance;
    int64_t provisional, busy_until;
};

struct timings {
    struct card_timings cards[MOST_CARDS];
};
OWN_STATE(struct timings, own)

void timing_lock(int card) { pthread_mutex_lock(&own()->cards[card].lock); }
void timing_unlock(int card) { pthread_mutex_unlock(&own()->cards[card].lock); }

static void charge(int card, int64_t card_time) {
    own()->cards[card].provisional += card_time;
    own()->cards[card].busy_until += card_time;
    budget_charge(card, card_time);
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
    return kernel && kernel->launched && !kernel->timings &&
           own()->cards[card].oldest != own()->cards[card].next;
}

void timing_assume(int card, const void *handle, int64_t duration) {
    struct kernel *kernel = known(card, handle);
    if (kernel) learn(kernel, duration);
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
        int64_t duration = (int64_t)(milliseconds * MILLISECOND);
        charge(card, duration - timing->charged);
        timing_assume(card, timing->kernel, duration);
    }
    restore_capture_mode(mode);
    /* Only short kernels can be left, whatever their estimates have added up to. */
    int64_t latest = steady_time() + SHORT_KERNELS_PER_TIMING * ALWAYS_TIMED_FROM;
    if (all->oldest == all->next && all->busy_until > latest) all->busy_until = latest;
}

/* By chance, so that it cannot fall in step with the program's loop. */
static bool is_due(struct card_timings *all, const struct kernel *kernel) {
    all->chance = all->chance * 6364136223846793005ull + 1442695040888963407ull;
    return kernel->timings < FIRST_TIMINGS || kernel->longest >= ALWAYS_TIMED_FROM ||
           (all->chance >> 40) % SHORT_KERNELS_PER_TIMING == 0;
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
    bool due = is_due(all, kernel);
    if (due) timing_collect(place->card);
    int64_t now = steady_time();
    if (all->busy_until < now) all->busy_until = now;
    charge(place->card, kernel->duration);

    struct timing *timing = &all->timings[all->next % MOST_TIMINGS];
    if (!due || all->next - all->oldest == MOST_TIMINGS || !make_events(timing, place->context) ||
        CUDA(cuEventRecord, timing->start, stream) != CUDA_SUCCESS)
        return NULL;
    all->next++;
    timing->kernel = handle;
    timing->charged = kernel->duration;
    timing->launching = kernel->launched = true;
    return timing;
}

void timing_end(int card, struct timing *timing, CUstream stream, bool launched) {
    bool recorded = launched && CUDA(cuEventRecord, timing->end, stream) == CUDA_SUCCESS;
    timing_lock(card);
    if (!launched) charge(card, -timing->charged);
    if (!recorded) timing->kernel = NULL;
    timing->launching = false;
    if (timing->drop_events) destroy_events(timing);
    timing_unlock(card);
}

void timing_drop_events(int card) {
    if (!limits()->cards[card].share) return;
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
    for (int card = 0; account_open() && limits()->any_share && card < limits()->card_count;
         card++) {
        timing_lock(card);
        struct kernel *kernel = handle ? known(card, handle) : NULL;
        if (kernel) table_remove(&own()->cards[card].kernels, kernel);
        if (!handle) table_clear(&own()->cards[card].kernels);
        timing_unlock(card);
    }
}

int64_t timing_busy_until(int card) {
    int64_t now = steady_time();
    return own()->cards[card].busy_until > now ? own()->cards[card].busy_until : now;
}

int64_t timing_take_provisional(int card) {
    struct card_timings *all = &own()->cards[card];
    int64_t to_come = timing_busy_until(card) - steady_time();
    if (to_come > all->provisional) to_come = all->provisional;
    int64_t done = all->provisional - (to_come > 0 ? to_come : 0);
    all->provisional -= done;
    return done;
}

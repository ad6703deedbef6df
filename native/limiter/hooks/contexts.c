/* Initialisation and contexts. A context takes memory, so it must fit the limit like the rest. Its
 * size is not known beforehand: we reserve an estimate, and end one that turns out not to fit. */
#include <pthread.h>

#include "compute/timing.h"
#include "files/usage_file.h"
#include "memory/first_use.h"
#include "memory/measure.h"
#include "memory/pools.h"
#include "process/devices.h"
#include "process/numbering.h"

/* A little above the 400 MiB or so that users report, until a real one has been measured. */
#define FIRST_CONTEXT_ESTIMATE (448ull << 20)

struct contexts {
    struct card_contexts {
        pthread_mutex_t lock; /* orders this process's context calls on the card */
        CUcontext primary;
        CUdevice device;
    } cards[MOST_CARDS];
};
OWN_STATE(struct contexts, own)

static void lock(int card) { pthread_mutex_lock(&own()->cards[card].lock); }

static CUresult unlocked(int card, CUresult result) {
    pthread_mutex_unlock(&own()->cards[card].lock);
    return result;
}

static void lock_all(void) {
    for (int card = 0; card < limits()->card_count; card++) lock(card);
}

static CUresult all_unlocked(CUresult result) {
    for (int card = 0; card < limits()->card_count; card++) unlocked(card, result);
    return result;
}

/* A stub that finds the driver asks it for cuInit, and so comes back to ours. */
static CUresult init_through_stub(unsigned flags, const void *caller) {
    static atomic_flag tried = ATOMIC_FLAG_INIT;
    __typeof__(&cuInit) stub =
        atomic_flag_test_and_set(&tried) ? NULL : hidden_stub(CALL_cuInit, caller);
    return stub ? stub(flags) : CUDA_ERROR_NO_DEVICE;
}

CUresult cuInit(unsigned flags) {
    if (!REAL(cuInit)) return init_through_stub(flags, __builtin_return_address(0));
    if (!account_open() || usage_join() < 0) return CUDA_ERROR_NOT_PERMITTED;
    /* These take the loader's lock, which a library's constructor holds when it calls us. So they
     * must not be left until we hold a lock of our own. */
    measure_start();
    driver_find_functions();
    return init_with_granted_cards(flags);
}

static CUresult granted_card(CUdevice device, int *card) {
    CUresult result = card_of_device(device, card);
    if (result != CUDA_SUCCESS || *card != NOT_GRANTED) return result;
    complain("CUDA device %d is not one of this workload's cards", device);
    return CUDA_ERROR_INVALID_DEVICE;
}

struct start {
    struct reservation reservation;
    bool alone; /* the process held nothing on the card before */
};

static bool begin_start(int card, struct start *start) {
    uint64_t known = usage->context_size[card];
    int slot = usage_join();
    *start = (struct start){{card, DEVICE_MEMORY, known ? known : FIRST_CONTEXT_ESTIMATE},
                            slot >= 0 && !usage->counts[slot].device[card]};
    return reserve_or_trim(&start->reservation);
}

/* Returns whether the context fits. */
static bool finish_start(const struct start *start, CUcontext context) {
    int card = start->reservation.card;
    forget_places();
    account_doubt(card);
    holdings_add(CONTEXT, &start->reservation, context, (uintptr_t)context,
                 start->reservation.bytes);
    bool fits = account_check(card);
    uint64_t size = start->alone ? account_measured(card) : 0;
    if (size && usage->counts[usage_own_slot()].device[card] == start->reservation.bytes)
        usage->context_size[card] = size;
    return fits;
}

struct end {
    struct release release;
    bool known;
};

static struct end begin_end(CUcontext context) {
    struct end end;
    end.known = holdings_begin_release(CONTEXT, (uintptr_t)context, &end.release);
    if (end.known) timing_drop_events(end.release.holding.card);
    return end;
}

static void finish_end(const struct end *end, bool ended, bool primary) {
    if (!end->known) return;
    const struct holding *context = &end->release.holding;
    if (ended) {
        account_doubt(context->card);
        holdings_drop_context(context->card, context->context, primary);
        forget_uses(NULL);
        timing_forget_kernel(NULL);
    }
    holdings_end_release(&end->release, ended);
}

static void finish_primary_end(int card, const struct end *end) {
    struct card_contexts *contexts = &own()->cards[card];
    unsigned flags;
    int active = 0;
    if (end->known) (void)CUDA(cuDevicePrimaryCtxGetState, contexts->device, &flags, &active);
    if (!active) contexts->primary = NULL;
    finish_end(end, !active, true);
}

static CUresult end_primary(CUresult (*call)(CUdevice), CUdevice device, int card) {
    struct end end = begin_end(own()->cards[card].primary);
    CUresult result = call(device);
    finish_primary_end(card, &end);
    return result;
}

static CUresult retain_primary(CUcontext *context, CUdevice device, int card) {
    struct card_contexts *contexts = &own()->cards[card];
    struct start start;
    if (contexts->primary) return CUDA(cuDevicePrimaryCtxRetain, context, device);
    if (!begin_start(card, &start)) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA(cuDevicePrimaryCtxRetain, context, device);
    if (result != CUDA_SUCCESS) {
        account_settle(&start.reservation, 0);
        return result;
    }
    contexts->primary = *context;
    contexts->device = device;
    if (finish_start(&start, *context)) return CUDA_SUCCESS;
    end_primary(REAL(cuDevicePrimaryCtxRelease), device, card);
    /* References from before a reset would keep it alive. */
    if (contexts->primary) end_primary(REAL(cuDevicePrimaryCtxReset), device, card);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    int card;
    CUresult result = granted_card(device, &card);
    if (result != CUDA_SUCCESS) return result;
    lock(card);
    return unlocked(card, retain_primary(context, device, card));
}

static CUresult release_or_reset(CUresult (*call)(CUdevice), CUdevice device) {
    int card;
    if (!call) return CUDA_ERROR_NOT_INITIALIZED;
    if (card_of_device(device, &card) != CUDA_SUCCESS || card == NOT_GRANTED) return call(device);
    lock(card);
    return unlocked(card, end_primary(call, device, card));
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return release_or_reset(REAL(cuDevicePrimaryCtxRelease), device);
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    return release_or_reset(REAL(cuDevicePrimaryCtxRelease_v2), device);
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
    return release_or_reset(REAL(cuDevicePrimaryCtxReset), device);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    return release_or_reset(REAL(cuDevicePrimaryCtxReset_v2), device);
}

static CUresult destroy_locked(CUresult (*call)(CUcontext), CUcontext context) {
    struct end end = begin_end(context);
    CUresult result = call(context);
    finish_end(&end, result == CUDA_SUCCESS, false);
    return result;
}

/* Once the handle is free, the driver may give it to a new context on any card. */
static CUresult destroy(CUresult (*call)(CUcontext), CUcontext context) {
    if (!call || !account_open()) return CUDA_ERROR_NOT_INITIALIZED;
    lock_all();
    return all_unlocked(destroy_locked(call, context));
}

CUresult cuCtxDestroy(CUcontext context) { return destroy(REAL(cuCtxDestroy), context); }
CUresult cuCtxDestroy_v2(CUcontext context) { return destroy(REAL(cuCtxDestroy_v2), context); }

/* On success the card's lock is held, until finish_create. */
static CUresult begin_create(CUdevice device, struct start *start) {
    int card;
    CUresult result = granted_card(device, &card);
    if (result != CUDA_SUCCESS) return result;
    lock(card);
    return begin_start(card, start) ? CUDA_SUCCESS : unlocked(card, CUDA_ERROR_OUT_OF_MEMORY);
}

static CUresult finish_create(const struct start *start, CUresult result, CUcontext *context) {
    if (result != CUDA_SUCCESS) {
        account_settle(&start->reservation, 0);
    } else if (!finish_start(start, *context)) {
        destroy_locked(REAL(cuCtxDestroy_v2), *context);
        *context = NULL;
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    return unlocked(start->reservation.card, result);
}

#define CREATE(name, ...)                                                                          \
    struct start start;                                                                            \
    CUresult result = begin_create(device, &start);                                                \
    return result ? result                                                                         \
                  : finish_create(&start, CUDA(name, context, __VA_ARGS__, device), context)

CUresult cuCtxCreate(CUcontext *context, unsigned flags, CUdevice device) {
    CREATE(cuCtxCreate, flags);
}
CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    CREATE(cuCtxCreate_v2, flags);
}

CUresult cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *affinity, int count,
                        unsigned flags, CUdevice device) {
    CREATE(cuCtxCreate_v3, affinity, count, flags);
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                        CUdevice device) {
    CREATE(cuCtxCreate_v4, parameters, flags);
}

/* A green context holds the primary one, which the driver would start behind our back. */
CUresult cuGreenCtxCreate(CUgreenCtx *green, CUdevResourceDesc description, CUdevice device,
                          unsigned flags) {
    int card;
    CUcontext primary;
    CUresult result = granted_card(device, &card);
    if (result != CUDA_SUCCESS) return result;
    lock(card);
    result = retain_primary(&primary, device, card);
    if (result != CUDA_SUCCESS) return unlocked(card, result);
    result = CUDA(cuGreenCtxCreate, green, description, device, flags);
    forget_places();
    account_doubt(card);
    if (result == CUDA_SUCCESS && !account_check(card)) {
        (void)CUDA(cuGreenCtxDestroy, *green);
        account_doubt(card);
        *green = NULL;
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    end_primary(REAL(cuDevicePrimaryCtxRelease_v2), device, card);
    return unlocked(card, result);
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) {
    struct end ends[MOST_CARDS];
    if (!account_open()) return CUDA_ERROR_NOT_INITIALIZED;
    lock_all();
    int cards = limits()->card_count;
    for (int card = 0; card < cards; card++) ends[card] = begin_end(own()->cards[card].primary);
    CUresult result = CUDA(cuGreenCtxDestroy, green);
    account_doubt_all();
    for (int card = 0; card < cards; card++) finish_primary_end(card, &ends[card]);
    return all_unlocked(result);
}

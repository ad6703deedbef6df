/* Initialisation and contexts. A context takes memory, so it must fit the limit like the rest. */
#include <pthread.h>

#include "account.h"
#include "devices.h"
#include "libc.h"
#include "limits_file.h"
#include "measure.h"

/* Orders this process's context calls on one card. The driver may reuse a handle at once. */
static pthread_mutex_t locks[MOST_CARDS] = {[0 ... MOST_CARDS - 1] = PTHREAD_MUTEX_INITIALIZER};
static CUcontext primaries[MOST_CARDS];

static void forget_parent(void) {
    for (int card = 0; card < MOST_CARDS; card++) {
        pthread_mutex_init(&locks[card], NULL);
        primaries[card] = NULL;
    }
}

static void watch_for_forks(void) { call_in_forked_children(forget_parent); }

CUresult cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!REAL(cuInit)) return CUDA_ERROR_NO_DEVICE;
    if (!account_join()) return CUDA_ERROR_NOT_PERMITTED;
    pthread_once(&once, watch_for_forks);
    /* These take the loader's lock, which a library's constructor holds when it calls us. So they
     * must not be left until we hold a lock of our own. */
    measure_start();
    driver_find_functions();
    return REAL(cuInit)(flags);
}

static CUresult granted_card(CUdevice device, int *card) {
    CUresult result = card_of_device(device, card);
    if (result != CUDA_SUCCESS) return result;
    if (*card != NOT_GRANTED) return account_join() ? CUDA_SUCCESS : CUDA_ERROR_NOT_PERMITTED;
    complain("CUDA device %d is not one of this workload's cards; has CUDA_VISIBLE_DEVICES or "
             "NVIDIA_VISIBLE_DEVICES been changed?",
             device);
    return CUDA_ERROR_INVALID_DEVICE;
}

static bool primary_is_active(CUdevice device) {
    unsigned flags;
    int active = 0;
    return CUDA(cuDevicePrimaryCtxGetState, device, &flags, &active) == CUDA_SUCCESS && active;
}

static CUresult end_primary(CUresult (*call)(CUdevice), CUdevice device, int card) {
    int held_card = account_begin_destroy(primaries[card]);
    CUresult result = call(device);
    CUcontext ended = primary_is_active(device) ? NULL : primaries[card];
    if (ended) primaries[card] = NULL;
    account_end_destroy(held_card, ended);
    return result;
}

static CUresult start_primary(CUcontext *context, CUdevice device, int card) {
    struct reservation reservation;
    if (!account_reserve_context(card, &reservation)) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = CUDA(cuDevicePrimaryCtxRetain, context, device);
    if (result != CUDA_SUCCESS) {
        account_cancel(reservation);
        return result;
    }
    primaries[card] = *context;
    if (account_settle_context(reservation, *context)) return CUDA_SUCCESS;
    end_primary(REAL(cuDevicePrimaryCtxRelease), device, card);
    /* References from before a reset would keep it alive. */
    if (primaries[card]) end_primary(REAL(cuDevicePrimaryCtxReset), device, card);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    int card;
    CUresult result = granted_card(device, &card);
    if (result != CUDA_SUCCESS) return result;
    pthread_mutex_lock(&locks[card]);
    result = primaries[card] ? CUDA(cuDevicePrimaryCtxRetain, context, device)
                             : start_primary(context, device, card);
    pthread_mutex_unlock(&locks[card]);
    return result;
}

static CUresult release_or_reset(CUresult (*call)(CUdevice), CUdevice device) {
    int card;
    if (!call) return CUDA_ERROR_NOT_INITIALIZED;
    if (card_of_device(device, &card) != CUDA_SUCCESS || card == NOT_GRANTED) return call(device);
    pthread_mutex_lock(&locks[card]);
    CUresult result = end_primary(call, device, card);
    pthread_mutex_unlock(&locks[card]);
    return result;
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
    int card = account_begin_destroy(context);
    CUresult result = call(context);
    account_end_destroy(card, result == CUDA_SUCCESS ? context : NULL);
    return result;
}

/* Once the handle is free, the driver may give it to a new context on any card. */
static CUresult destroy(CUresult (*call)(CUcontext), CUcontext context) {
    if (!call || !account_open()) return CUDA_ERROR_NOT_INITIALIZED;
    for (int card = 0; card < limits()->card_count; card++) pthread_mutex_lock(&locks[card]);
    CUresult result = destroy_locked(call, context);
    for (int card = 0; card < limits()->card_count; card++) pthread_mutex_unlock(&locks[card]);
    return result;
}

CUresult cuCtxDestroy(CUcontext context) { return destroy(REAL(cuCtxDestroy), context); }
CUresult cuCtxDestroy_v2(CUcontext context) { return destroy(REAL(cuCtxDestroy_v2), context); }

/* On success the card's lock is held, until finish_create. */
static CUresult begin_create(CUdevice device, struct reservation *reservation) {
    int card;
    CUresult result = granted_card(device, &card);
    if (result != CUDA_SUCCESS) return result;
    pthread_mutex_lock(&locks[card]);
    if (account_reserve_context(card, reservation)) return CUDA_SUCCESS;
    pthread_mutex_unlock(&locks[card]);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult finish_create(struct reservation reservation, CUresult result, CUcontext *context) {
    if (result != CUDA_SUCCESS) {
        account_cancel(reservation);
    } else if (!account_settle_context(reservation, *context)) {
        destroy_locked(REAL(cuCtxDestroy_v2), *context);
        *context = NULL;
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    pthread_mutex_unlock(&locks[reservation.card]);
    return result;
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    struct reservation reservation;
    CUresult result = begin_create(device, &reservation);
    if (result != CUDA_SUCCESS) return result;
    return finish_create(reservation, CUDA(cuCtxCreate_v2, context, flags, device), context);
}

CUresult cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *affinity, int count,
                        unsigned flags, CUdevice device) {
    struct reservation reservation;
    CUresult result = begin_create(device, &reservation);
    if (result != CUDA_SUCCESS) return result;
    result = CUDA(cuCtxCreate_v3, context, affinity, count, flags, device);
    return finish_create(reservation, result, context);
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                        CUdevice device) {
    struct reservation reservation;
    CUresult result = begin_create(device, &reservation);
    if (result != CUDA_SUCCESS) return result;
    result = CUDA(cuCtxCreate_v4, context, parameters, flags, device);
    return finish_create(reservation, result, context);
}

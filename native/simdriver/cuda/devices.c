/* Initialisation, and the devices that CUDA_VISIBLE_DEVICES leaves. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/driver.h"
#include "machine/mig.h"

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
bool launches_block;

static const struct sim_card *devices[SIM_MOST_CARDS];
static int device_count;
static _Atomic bool initialized, forked;

/* A card in MIG mode is not a device, and each of its instances is. */
static int list_present(const struct sim_machine *machine, const struct sim_card **present) {
    int count = 0;
    for (int index = 0; index < machine->card_count; index++) {
        const struct sim_card *card = &machine->cards[index], *device;
        if (!card->mig && count < SIM_MOST_CARDS) present[count++] = card;
        for (unsigned at = 0; count < SIM_MOST_CARDS && (device = sim_mig_device(card, at)); at++)
            present[count++] = device;
    }
    return count;
}

/* CUDA's own form has `GPU-` or `MIG-` even where NVML's has not, as on a Jetson. */
static const char *digits_of(const struct sim_card *card) {
    return card->uuid + (card->uuid[3] == '-' ? strlen("GPU-") : 0);
}

static const struct sim_card *card_named(const struct sim_card **present, int count,
                                         const char *name, size_t length) {
    if (length && strspn(name, "0123456789") == length) {
        int index = length < 4 ? atoi(name) : SIM_MOST_CARDS;
        return index < count ? present[index] : NULL;
    }
    for (int index = 0; length > strlen("GPU-") && index < count; index++) {
        char uuid[64];
        snprintf(uuid, sizeof uuid, "%s-%s", present[index]->parent ? "MIG" : "GPU",
                 digits_of(present[index]));
        if (strncmp(uuid, name, length) == 0) return present[index];
    }
    return NULL;
}

/* NVML counts by PCI address, and CUDA the fastest card first. Here that is the newest model. */
static void put_fastest_first(const struct sim_card **cards, int count) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    for (int next = 1; next < count && !(order && strcmp(order, "PCI_BUS_ID") == 0); next++)
        for (int at = next; at && cards[at]->capability_major > cards[at - 1]->capability_major;
             at--) {
            const struct sim_card *faster = cards[at];
            cards[at] = cards[at - 1];
            cards[at - 1] = faster;
        }
}

/* Like the real driver, this stops at the first entry that names no card. */
static void choose_devices(const struct sim_machine *machine, const char *list) {
    const struct sim_card *present[SIM_MOST_CARDS];
    int count = list_present(machine, present);
    put_fastest_first(present, count);
    if (!list) memcpy(devices, present, (size_t)(device_count = count) * sizeof *present);
    while (device_count < count) {
        size_t length = strcspn(list, ",");
        const struct sim_card *card = card_named(present, count, list, length);
        if (!card) return;
        devices[device_count++] = card;
        list += length + (list[length] == ',');
    }
}

/* The real driver does not survive a fork either. */
static void disable_in_child(void) { forked = true; }

static void initialize(void) {
    const struct sim_machine *machine = sim_machine();
    if (machine) choose_devices(machine, getenv("CUDA_VISIBLE_DEVICES"));
    launches_block = strcmp(getenv("CUDA_LAUNCH_BLOCKING") ?: "", "1") == 0;
    pthread_atfork(NULL, NULL, disable_in_child);
    initialized = device_count > 0;
}

CUresult cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    pthread_once(&once, initialize);
    return device_count ? check_initialized() : CUDA_ERROR_NO_DEVICE;
}

void *allocate_zeroed(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) abort();
    return memory;
}

CUresult check_initialized(void) {
    return initialized && !forked ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult device_card(CUdevice device, const struct sim_card **card) {
    TRY(check_initialized());
    if (device < 0 || device >= device_count) return CUDA_ERROR_INVALID_DEVICE;
    *card = devices[device];
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    if (!version) return CUDA_ERROR_INVALID_VALUE;
    *version = SIM_CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    TRY(check_initialized());
    if (!count) return CUDA_ERROR_INVALID_VALUE;
    *count = device_count;
    return CUDA_SUCCESS;
}

static CUresult card_for_query(CUdevice device, const void *out, const struct sim_card **card) {
    TRY(device_card(device, card));
    return out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    const struct sim_card *card;
    TRY(card_for_query(ordinal, device, &card));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    const struct sim_card *card;
    TRY(card_for_query(device, size > 0 ? name : NULL, &card));
    snprintf(name, (size_t)size, "%s", card->model);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *bus_id, int size, CUdevice device) {
    const struct sim_card *card;
    TRY(card_for_query(device, size > 0 ? bus_id : NULL, &card));
    snprintf(bus_id, (size_t)size, "%s", card->bus_id + 4); /* CUDA's domain has four digits */
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    const struct sim_card *card;
    TRY(card_for_query(device, uuid, &card));
    const char *text = digits_of(card);
    for (size_t at = 0; at < sizeof uuid->bytes; at++, text += 2) {
        text += *text == '-';
        if (sscanf(text, "%2hhx", (unsigned char *)&uuid->bytes[at]) != 1)
            return CUDA_ERROR_INVALID_DEVICE;
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { return cuDeviceGetUuid_v2(uuid, device); }

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    const struct sim_card *card;
    TRY(card_for_query(device, bytes, &card));
    *bytes = card->total - card->reserved;
    return CUDA_SUCCESS;
}

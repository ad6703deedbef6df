/* Where a call takes effect: from the driver's names for a card to ours. Only the UUID is the same
 * everywhere. A card is NOT_GRANTED if the workload can see it but was not given it. */
#pragma once

#include "files/limits_file.h"
#include "hooks/driver.h"

struct place {
    CUcontext context;
    CUdevice device;
    int card;
};

CUresult card_of_device(CUdevice device, int *card);
nvmlReturn_t card_of_nvml_device(nvmlDevice_t device, int *card);
CUresult current_place(struct place *place);
CUresult place_of_stream(CUstream stream, struct place *place);

/* For when a context is made, since it may get the handle of one that was on another card. */
void forget_places(void);

/* False for the host's memory. */
bool device_of_location(const CUmemLocation *location, CUdevice *device);

/* What a `_ptsz` call means by a stream. */
static inline CUstream per_thread(CUstream stream) {
    return stream ? stream : CU_STREAM_PER_THREAD;
}

bool is_capturing(CUstream stream);

/* Without these, our own calls could spoil a capture in any of the program's threads. */
CUstreamCaptureMode allow_during_capture(void);
void restore_capture_mode(CUstreamCaptureMode mode);

#include "measure.h"

#include <stdlib.h>
#include <unistd.h>

#include "driver.h"
#include "limits_file.h"

#define NOT_AVAILABLE (~0ull)

static _Atomic bool nvml_started;

/* Never shut down. NVML counts its users, so the program's own shutdown does not end ours. */
void measure_start(void) {
    if (!nvml_started && driver_load_nvml() && REAL(nvmlInit_v2) &&
        REAL(nvmlInit_v2)() == NVML_SUCCESS)
        nvml_started = true;
}

/* The caller frees the list. It may grow between asking for its size and reading it. */
static nvmlProcessInfo_t *list_processes(nvmlDevice_t device, unsigned *count) {
    for (unsigned room = 64; room <= 1 << 16; room *= 4) {
        nvmlProcessInfo_t *processes = malloc(room * sizeof *processes);
        if (!processes) break;
        *count = room;
        nvmlReturn_t result = NVML(nvmlDeviceGetComputeRunningProcesses_v2, device, count, processes);
        if (result == NVML_SUCCESS) return processes;
        free(processes);
        if (result != NVML_ERROR_INSUFFICIENT_SIZE) break;
    }
    *count = 0;
    return NULL;
}

bool measure_own_memory(int card, uint64_t *bytes) {
    nvmlDevice_t device;
    if (!nvml_started ||
        NVML(nvmlDeviceGetHandleByUUID, limits()->cards[card].uuid, &device) != NVML_SUCCESS)
        return false;
    unsigned count, pid = (unsigned)getpid();
    nvmlProcessInfo_t *processes = list_processes(device, &count);
    *bytes = 0;
    for (unsigned at = 0; at < count; at++)
        if (processes[at].pid == pid) *bytes = processes[at].usedGpuMemory;
    free(processes);
    return *bytes != 0 && *bytes != NOT_AVAILABLE;
}

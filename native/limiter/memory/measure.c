#include "memory/measure.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "hooks/driver.h"
#include "memory/account.h"

/* The first drivers to show a pid namespace its own pids, with their figures. */
#define FIRST_WITH_MEMORY 565
#define FIRST_WITH_CARD_TIME 570
#define HOST_PID_NAMESPACE "pid:[4026531836]"
#define MOST_CGROUP_TEXT 4096

struct session {
    atomic_int driver; /* its major version, once NVML has started */
    atomic_bool host_pids;
    nvmlDevice_t _Atomic devices[MOST_CARDS];
};
OWN_STATE(struct session, own)

/* Never shut down. NVML counts its users, so the program's own shutdown should not end ours. */
void measure_start(void) {
    char version[96] = "", namespace[32] = "";
    if (own()->driver || NVML(nvmlInit_v2) != NVML_SUCCESS) return;
    int major = 0;
    (void)NVML(nvmlSystemGetDriverVersion, version, sizeof version);
    for (int at = 0; at < 5 && version[at] >= '0' && version[at] <= '9'; at++)
        major = major * 10 + version[at] - '0';
    own()->host_pids = readlink("/proc/self/ns/pid", namespace, sizeof namespace - 1) > 0 &&
                       strcmp(namespace, HOST_PID_NAMESPACE) == 0;
    own()->driver = major ? major : 1;
}

static nvmlDevice_t device_of(int card) {
    nvmlDevice_t device = own()->devices[card];
    if (device || !own()->driver) return device;
    const char *uuid = limits()->cards[card].uuid;
    nvmlReturn_t result = NVML(nvmlDeviceGetHandleByUUID, uuid, &device);
    /* The program has shut NVML down more often than it started it. */
    if (result == NVML_ERROR_UNINITIALIZED && NVML(nvmlInit_v2) == NVML_SUCCESS)
        result = NVML(nvmlDeviceGetHandleByUUID, uuid, &device);
    if (result != NVML_SUCCESS) return NULL;
    own()->devices[card] = device;
    return device;
}

enum list { COMPUTING, DRAWING, SAMPLES, CARD_SAMPLES };

static nvmlReturn_t ask(nvmlDevice_t device, enum list kind, uint64_t since, void *list,
                        unsigned *count) {
    if (kind == COMPUTING)
        return NVML(nvmlDeviceGetComputeRunningProcesses_v2, device, count, list);
    if (kind == DRAWING) return NVML(nvmlDeviceGetGraphicsRunningProcesses_v2, device, count, list);
    nvmlValueType_t type;
    nvmlReturn_t result = kind == SAMPLES
                              ? NVML(nvmlDeviceGetProcessUtilization, device, list, count, since)
                              : NVML(nvmlDeviceGetSamples, device, NVML_GPU_UTILIZATION_SAMPLES,
                                     since, &type, count, list);
    if (result != NVML_ERROR_NOT_FOUND) return result;
    *count = 0;
    return NVML_SUCCESS;
}

/* A list may grow between asking for its size and reading it. */
static void *fetch(int card, enum list kind, uint64_t since, size_t size, unsigned *count) {
    bool our_pids = own()->host_pids || kind == CARD_SAMPLES ||
                    own()->driver >= (kind == SAMPLES ? FIRST_WITH_CARD_TIME : FIRST_WITH_MEMORY);
    for (unsigned room = 128; our_pids && device_of(card) && room <= 1 << 16; room *= 4) {
        void *list = calloc(*count = room, size);
        if (!list) break;
        nvmlReturn_t result = ask(device_of(card), kind, since, list, count);
        if (result == NVML_SUCCESS && *count <= room) return list;
        free(list);
        if (result == NVML_ERROR_UNINITIALIZED || result == NVML_ERROR_INVALID_ARGUMENT)
            own()->devices[card] = NULL;
        else if (result != NVML_ERROR_INSUFFICIENT_SIZE)
            break;
    }
    *count = 0;
    return NULL;
}

nvmlProcessInfo_t *measure_processes(int card, unsigned *count) {
    return fetch(card, COMPUTING, 0, sizeof(nvmlProcessInfo_t), count);
}

nvmlProcessInfo_t *measure_graphics_processes(int card, unsigned *count) {
    return fetch(card, DRAWING, 0, sizeof(nvmlProcessInfo_t), count);
}

nvmlProcessUtilizationSample_t *measure_card_time(int card, uint64_t since, unsigned *count) {
    return fetch(card, SAMPLES, since, sizeof(nvmlProcessUtilizationSample_t), count);
}

nvmlSample_t *measure_card_samples(int card, uint64_t since, unsigned *count) {
    return fetch(card, CARD_SAMPLES, since, sizeof(nvmlSample_t), count);
}

/* The text starts with a line break, so that each of its lines does. A pid of 0 is ours. */
static bool read_cgroups(pid_t pid, char text[MOST_CGROUP_TEXT]) {
    char path[32] = "/proc/self/cgroup";
    if (pid) snprintf(path, sizeof path, "/proc/%d/cgroup", pid);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    ssize_t length = read(file, text + 1, MOST_CGROUP_TEXT - 2);
    close(file);
    text[0] = '\n';
    text[length > 0 ? length + 1 : 1] = 0;
    return length > 0;
}

bool is_in_container(pid_t pid) {
    char ours[MOST_CGROUP_TEXT], theirs[MOST_CGROUP_TEXT];
    return limits()->in_container && pid > 0 && read_cgroups(pid, theirs) &&
           read_cgroups(0, ours) && strcmp(ours, theirs) == 0;
}

bool measure_cgroup(int card, uint64_t *bytes) {
    char text[MOST_CGROUP_TEXT], path[MOST_CGROUP_TEXT + 32];
    if (!limits()->in_container || !REAL(nvmlDeviceGetMemoryLimits_v1) || !device_of(card))
        return false;
    const char *line = read_cgroups(0, text) ? strstr(text, "\n0::") : NULL;
    if (!line) return false;
    snprintf(path, sizeof path, "/sys/fs/cgroup%.*s", (int)strcspn(line + 4, "\n"), line + 4);
    nvmlGetMemoryLimits_v1_t found = {.nameSpace = path};
    if (NVML(nvmlDeviceGetMemoryLimits_v1, device_of(card), &found) != NVML_SUCCESS) return false;
    *bytes = found.currentUsed;
    /* Any other limit is someone else's, and their cgroup may hold more than this container. */
    uint64_t limit = limits()->cards[card].bytes;
    return (found.hardLimit > limit ? found.hardLimit - limit : limit - found.hardLimit) <
           DRIVER_PAGE;
}

/* What NVML tells of processes. In a container that differs with the driver (docs/simulator.md). */
#include <unistd.h>

#include "nvml/nvml.h"

#define NO_LIMIT UINT64_MAX

static bool before(int major, int minor) {
    const struct sim_machine *machine = sim_machine();
    return machine->driver_major < major ||
           (machine->driver_major == major && machine->driver_minor < minor);
}

/* A container cannot learn real host pids. These are small, so that they clash with its own. */
static unsigned shown_pid(struct sim_process process, bool host_pids) {
    return host_pids && sim_machine()->in_container ? (unsigned)process.row + 1 : process.pid;
}

static nvmlReturn_t list(nvmlDevice_t device, bool graphics, unsigned *count,
                         nvmlProcessInfo_t *processes) {
    struct sim_process found[SIM_MOST_PROCESSES];
    unsigned room = processes ? *count : 0, present = sim_processes(card_of(device), found);
    bool host_pids = before(535, 129);
    bool reads_zero = sim_machine()->in_container && !host_pids && before(565, 0);
    *count = 0;
    for (unsigned at = 0; at < present; at++) {
        unsigned pid = shown_pid(found[at], host_pids);
        if (pid && found[at].draws == graphics && ++*count <= room)
            processes[*count - 1] =
                (nvmlProcessInfo_t){pid, reads_zero ? 0 : found[at].bytes, ~0u, ~0u};
    }
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                     nvmlProcessInfo_t *processes) {
    TRY(check_device(device, count));
    return list(device, false, count, processes);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                      nvmlProcessInfo_t *processes) {
    TRY(check_device(device, count));
    return list(device, true, count, processes);
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t device, unsigned *count,
                                                     nvmlProcessInfo_t *processes) {
    return nvmlDeviceGetComputeRunningProcesses_v3(device, count, processes);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v2(nvmlDevice_t device, unsigned *count,
                                                      nvmlProcessInfo_t *processes) {
    return nvmlDeviceGetGraphicsRunningProcesses_v3(device, count, processes);
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device,
                                             nvmlProcessUtilizationSample_t *samples,
                                             unsigned *count, unsigned long long since) {
    TRY(check_device(device, count));
    if (card_of(device)->mig) return NVML_ERROR_NOT_SUPPORTED;
    struct sim_process found[SIM_MOST_PROCESSES];
    unsigned room = samples ? *count : 0, present = sim_processes(card_of(device), found);
    struct sample kept[KEPT_SAMPLES];
    unsigned taken = engine_samples(card_of(device), since, kept);
    *count = samples ? 0 : present;
    for (unsigned at = 0; samples && at < present; at++) {
        /* Even where the pids are the container's own, a neighbour's sample keeps the host's. */
        nvmlProcessUtilizationSample_t mean = {
            .pid = shown_pid(found[at], before(570, 0) || !found[at].pid)};
        for (const struct sample *each = kept; each < kept + taken; each++)
            if (each->owner == found[at].row + 1)
                mean.smUtil += each->percent, mean.timeStamp = each->microseconds;
        if (mean.smUtil) mean.smUtil = (mean.smUtil + taken / 2) / taken;
        if (mean.pid && mean.smUtil && ++*count <= room) samples[*count - 1] = mean;
    }
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE
           : *count      ? NVML_SUCCESS
                         : NVML_ERROR_NOT_FOUND;
}

static const nvmlReturn_t cgroup_results[] = {
    [SIM_CGROUP_OK] = NVML_SUCCESS,
    [SIM_NO_CGROUP] = NVML_ERROR_OPERATING_SYSTEM,
    [SIM_NOT_LIMITED] = NVML_ERROR_NOT_SUPPORTED,
    [SIM_REFUSED] = NVML_ERROR_INVALID_ARGUMENT,
};

static nvmlReturn_t check_cgroup(nvmlDevice_t device, const char *path) {
    if (before(615, 0)) return NVML_ERROR_FUNCTION_NOT_FOUND;
    if (card_of(device)->mig) return NVML_ERROR_NOT_SUPPORTED;
    return path ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceSetMemoryLimits_v1(nvmlDevice_t device, nvmlSetMemoryLimits_v1_t *limits) {
    TRY(check_device(device, limits));
    TRY(check_cgroup(device, limits->nameSpace));
    if (geteuid() != 0 || sim_machine()->in_container) return NVML_ERROR_NO_PERMISSION;
    if (limits->softLimit > limits->hardLimit ||
        (limits->hardLimit != NO_LIMIT && limits->hardLimit > card_of(device)->total))
        return NVML_ERROR_INVALID_ARGUMENT;
    return cgroup_results[sim_set_cgroup_limit(card_of(device), limits->nameSpace,
                                               limits->softLimit, limits->hardLimit)];
}

nvmlReturn_t nvmlDeviceGetMemoryLimits_v1(nvmlDevice_t device, nvmlGetMemoryLimits_v1_t *limits) {
    uint64_t soft, hard, used;
    TRY(check_device(device, limits));
    TRY(check_cgroup(device, limits->nameSpace));
    const struct sim_card *card = card_of(device);
    TRY(cgroup_results[sim_get_cgroup_limit(card, limits->nameSpace, &soft, &hard, &used)]);
    *limits = (nvmlGetMemoryLimits_v1_t){limits->nameSpace, soft, hard, used};
    return NVML_SUCCESS;
}

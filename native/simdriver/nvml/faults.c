/* Failures on demand, from the files in the machine's `faults` folder. */
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nvml/nvml.h"

#define POLL_MILLISECONDS 10

struct nvmlEventSet_st {
    uint64_t cards; /* a bit for each that is registered */
    long read_up_to;
};

static FILE *open_fault(char path[PATH_MAX], const char *prefix, const char *name) {
    snprintf(path, PATH_MAX, "%s/faults/%s%s", sim_machine()->folder, prefix, name);
    return fopen(path, "re");
}

nvmlReturn_t fault(const struct sim_card *card, const char *name) {
    char path[PATH_MAX], prefix[16], text[16] = "";
    snprintf(prefix, sizeof prefix, "%d.", card->number);
    FILE *file = open_fault(path, prefix, name);
    if (!file) return NVML_SUCCESS;
    bool has_text = fscanf(file, "%15s", text) == 1;
    fclose(file);
    if (has_text && strcmp(text, "kill") == 0 && unlink(path) == 0) raise(SIGKILL);
    return (nvmlReturn_t)strtoul(text, NULL, 10);
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *correctable,
                                       unsigned *uncorrectable, unsigned *pending,
                                       unsigned *failed) {
    TRY(check_device(device, correctable && uncorrectable && pending ? failed : NULL));
    *correctable = *failed = 0;
    *uncorrectable = *pending = fault(card_of(device), "remap-pending") != NVML_SUCCESS;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    TRY(check(set));
    if (!(*set = calloc(1, sizeof **set))) return NVML_ERROR_INSUFFICIENT_RESOURCES;
    char path[PATH_MAX];
    FILE *file = open_fault(path, "", "xids");
    if (file && fseek(file, 0, SEEK_END) == 0) (*set)->read_up_to = ftell(file);
    if (file) fclose(file);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
    TRY(check(set));
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types,
                                      nvmlEventSet_t set) {
    TRY(check_device(device, set));
    if (types & nvmlEventTypeXidCriticalError) set->cards |= 1ull << card_of(device)->number;
    return NVML_SUCCESS;
}

static bool next_xid(nvmlEventSet_t set, nvmlEventData_t *data) {
    char path[PATH_MAX], line[64];
    FILE *file = open_fault(path, "", "xids");
    if (!file) return false;
    bool found = false;
    fseek(file, set->read_up_to, SEEK_SET);
    while (!found && fgets(line, sizeof line, file) && strchr(line, '\n')) {
        unsigned number, xid;
        set->read_up_to = ftell(file);
        found = sscanf(line, "%u %u", &number, &xid) == 2 && number < SIM_MOST_CARDS &&
                set->cards >> number & 1;
        if (found)
            *data = (nvmlEventData_t){(nvmlDevice_t)card_numbered((int)number),
                                      nvmlEventTypeXidCriticalError, xid, ~0u, ~0u};
    }
    fclose(file);
    return found;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *data, unsigned milliseconds) {
    TRY(check(set ? data : NULL));
    for (unsigned waited = 0; !next_xid(set, data); waited += POLL_MILLISECONDS) {
        if (waited >= milliseconds) return NVML_ERROR_TIMEOUT;
        usleep(POLL_MILLISECONDS * 1000);
    }
    return NVML_SUCCESS;
}

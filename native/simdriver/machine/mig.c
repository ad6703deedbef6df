#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "machine/state.h"

static struct sim_card devices[SIM_MOST_CARDS][SIM_MOST_COMPUTES];
static unsigned described_serials[SIM_MOST_CARDS][SIM_MOST_COMPUTES];

struct sim_instance *sim_instance(const struct sim_card *card, int number) {
    struct sim_instance *instance = &state->instances[number];
    return instance->serial && instance->card == card->number ? instance : NULL;
}

int sim_instance_number(const struct sim_instance *instance) {
    return (int)(instance - state->instances);
}

static unsigned slices(const struct sim_card *card, unsigned profile, unsigned start) {
    return ((1u << card->profiles[profile].size) - 1) << start;
}

struct sim_instance *sim_create_instance(const struct sim_card *card, unsigned profile,
                                         unsigned start) {
    struct sim_instance *made = NULL;
    unsigned taken = 0, alike = 0;
    int first_number = sim_machine()->host_card_count;
    lock_state();
    for (int number = SIM_MOST_CARDS - 1; number >= first_number; number--) {
        const struct sim_instance *other = sim_instance(card, number);
        if (!state->instances[number].serial) made = &state->instances[number];
        if (other) taken |= slices(card, other->profile, other->start);
        alike += other && other->profile == profile;
    }
    if (taken & slices(card, profile, start) || alike >= card->profiles[profile].most) made = NULL;
    if (made) {
        *made = (struct sim_instance){.card = card->number, .profile = profile, .start = start};
        made->serial = ++state->last_serial;
    }
    unlock_state();
    return made;
}

void sim_seed_instances(const char *description) {
    FILE *file = fopen(description, "re");
    char line[256];
    lock_state();
    while (file && !state->seeded && fgets(line, sizeof line, file)) {
        struct sim_instance seed = {.serial = state->last_serial + 1};
        unsigned number;
        if (sscanf(line, "instance %u %d %u %u %hhu %47s", &number, &seed.card, &seed.profile,
                   &seed.start, &seed.computes[0], seed.uuid) != 6 ||
            number >= SIM_MOST_CARDS)
            continue;
        state->instances[number] = seed;
        state->last_serial++;
    }
    state->seeded = 1;
    unlock_state();
    if (file) fclose(file);
}

/* Unlike a real one's, the UUID is new each time that an instance is made. */
static const struct sim_card *describe(const struct sim_card *card,
                                       const struct sim_instance *instance, unsigned compute) {
    int number = sim_instance_number(instance);
    struct sim_card *device = &devices[number][compute];
    if (described_serials[number][compute] == instance->serial) return device;
    *device = *card;
    device->number = number;
    device->parent = card;
    device->instance_id = sim_instance_id(instance);
    device->compute_id = compute;
    device->total = card->profiles[instance->profile].memory_mib * SIM_MIB;
    device->reserved = device->preused = 0;
    device->size_known = true;
    snprintf(device->model, sizeof device->model, "%.63s MIG %s", card->model,
             card->profiles[instance->profile].name);
    if (instance->uuid[0] && !compute)
        strcpy(device->uuid, instance->uuid);
    else
        snprintf(device->uuid, sizeof device->uuid, "MIG-%.24s%08x%04x", card->uuid + 4,
                 instance->serial, compute);
    described_serials[number][compute] = instance->serial;
    return device;
}

/* gpuslice/simulator/machine.py lists the same numbers in its stand-in for the driver's table. */
static bool has_capability(const struct sim_card *device, unsigned offset) {
    char path[64];
    unsigned minor = 3 + (unsigned)device->parent->number * 72 + (device->instance_id - 1) * 9;
    snprintf(path, sizeof path, "/dev/nvidia-caps/nvidia-cap%u", minor + offset);
    return access(path, F_OK) == 0;
}

static bool is_visible(const struct sim_card *device) {
    return !sim_machine()->in_container || is_handed_over(device->uuid) ||
           (has_capability(device, 0) && has_capability(device, 1 + device->compute_id));
}

const struct sim_card *sim_mig_device(const struct sim_card *card, unsigned index) {
    for (int number = 0; number < SIM_MOST_CARDS; number++) {
        const struct sim_instance *instance = sim_instance(card, number);
        for (unsigned compute = 0; instance && compute < SIM_MOST_COMPUTES; compute++)
            if (instance->computes[compute] && is_visible(describe(card, instance, compute)) &&
                !index--)
                return &devices[number][compute];
    }
    return NULL;
}

bool sim_is_mig_device(const struct sim_card *device) {
    uintptr_t offset = (uintptr_t)device - (uintptr_t)devices;
    return offset < sizeof devices && offset % sizeof *device == 0 && device->parent;
}

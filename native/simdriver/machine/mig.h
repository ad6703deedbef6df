/* MIG instances. They belong to the machine, and outlive the process that made them. */
#pragma once

#include <stdatomic.h>

#include "machine/machine.h"

/* They are kept under the numbers that no card has, and their memory is counted there. */
struct sim_instance {
    _Alignas(8) _Atomic unsigned serial; /* 0 if there is none */
    int card;
    unsigned profile, start;
    unsigned char computes[SIM_MOST_COMPUTES]; /* the slices of each compute instance, or 0 */
    char uuid[48];                             /* of the first, if the description gives it */
};

/* NULL if `number` is not an instance of this card. */
struct sim_instance *sim_instance(const struct sim_card *card, int number);

int sim_instance_number(const struct sim_instance *instance);

static inline unsigned sim_instance_id(const struct sim_instance *instance) {
    return instance->start + 1;
}

/* NULL if its slices are taken, or the card has as many of this profile as it can. */
struct sim_instance *sim_create_instance(const struct sim_card *card, unsigned profile,
                                         unsigned start);

/* The first process to open a machine makes the instances of its description. */
void sim_seed_instances(const char *description);

/* The card's devices that this process can see, in order. NULL after the last. */
const struct sim_card *sim_mig_device(const struct sim_card *card, unsigned index);
bool sim_is_mig_device(const struct sim_card *device);

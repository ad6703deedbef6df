/* The simulated machine: its cards, and what every process holds on them.
 *
 * A folder describes it (docs/simulator.md). Both libraries and all processes share its `state`
 * file. This is the oracle that the limiter is tested against, so it shares no code with it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "old_glibc.h"

#define SIM_MIB (1ull << 20)
#define SIM_MOST_CARDS 64
#define SIM_MOST_PROCESSES 2048
#define SIM_CUDA_VERSION 13000

struct sim_card {
    int number; /* on the host, whichever cards this process can see */
    char uuid[48];
    char bus_id[32];
    char model[96];
    bool size_known;
    bool mig;
    int compute_mode; /* as NVML numbers them; reported, but not enforced */
    uint64_t total, reserved;
    uint64_t preused; /* in use by nothing that the process list shows */
};

struct sim_machine {
    uint64_t context_bytes;
    int card_count; /* of the cards this process can see */
    struct sim_card cards[SIM_MOST_CARDS];
};

struct sim_process {
    unsigned pid;
    uint64_t bytes;
};

enum sim_memory { SIM_DEVICE, SIM_MANAGED };

/* NULL if there is no simulated machine. */
const struct sim_machine *sim_machine(void);

/* Managed memory always succeeds: the real driver pages it out to the host. */
bool sim_take(const struct sim_card *card, enum sim_memory kind, uint64_t bytes);
void sim_give_back(const struct sim_card *card, enum sim_memory kind, uint64_t bytes);

/* Without reserved memory. */
uint64_t sim_used(const struct sim_card *card);

/* The processes in the caller's pid namespace, less their managed memory. Fills at most `room`
 * entries and returns how many there are. */
unsigned sim_processes(const struct sim_card *card, struct sim_process *found, unsigned room);

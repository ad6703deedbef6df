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
#define SIM_MOST_PROFILES 8
#define SIM_MOST_COMPUTES 7
#define SIM_MOST_LINKS 36
#define SIM_SWITCH 0xff

struct sim_profile {
    unsigned kind; /* as NVML numbers them, unlike their IDs */
    unsigned compute_slices, size, most;
    unsigned starts; /* a bit for each */
    unsigned memory_mib;
    char name[24];
};

/* A MIG device is one too, with its own memory and time. */
struct sim_card {
    int number; /* on the host, whichever cards this process can see */
    char uuid[48];
    char bus_id[32];
    char model[96];
    bool size_known;
    bool mig;
    int compute_mode;                       /* as NVML numbers them; reported, but not enforced */
    int capability_major, capability_minor; /* 0.0 if not known */
    uint64_t total, reserved;
    uint64_t preused; /* in use by nothing that the process list shows */

    unsigned link_count;
    unsigned char links[SIM_MOST_LINKS]; /* the number of the card at the far end, or SIM_SWITCH */
    unsigned char paths[SIM_MOST_CARDS]; /* to each card, as NVML's level; 0 if not known */

    unsigned profile_count;
    struct sim_profile profiles[SIM_MOST_PROFILES];
    const struct sim_card *parent; /* of a MIG device */
    unsigned instance_id, compute_id;
};

struct sim_machine {
    uint64_t context_bytes, context_ns, first_launch_ns;
    bool idle_keeps_owner; /* in a sample; which the real driver does is not known */
    char driver[32];
    const char *folder;
    int driver_major, driver_minor;
    bool in_container; /* the cards were handed over by a container runtime */
    int host_card_count;
    int card_count; /* of the cards this process can see */
    struct sim_card cards[SIM_MOST_CARDS];
};

/* NULL if there is no simulated machine. */
const struct sim_machine *sim_machine(void);

struct sim_process {
    int row;
    unsigned pid; /* as the caller sees it, or 0 if it cannot */
    uint64_t bytes;
    bool draws; /* it is listed as a graphics process */
};

enum sim_memory { SIM_DEVICE, SIM_MANAGED };

/* Managed memory always succeeds: the real driver pages it out to the host. */
bool sim_take(const struct sim_card *card, enum sim_memory kind, uint64_t bytes);
void sim_give_back(const struct sim_card *card, enum sim_memory kind, uint64_t bytes);

/* Without reserved memory. */
uint64_t sim_used(const struct sim_card *card);

/* The processes on a card, less their managed memory. Returns how many there are. */
unsigned sim_processes(const struct sim_card *card, struct sim_process found[SIM_MOST_PROCESSES]);

enum sim_cgroup_result { SIM_CGROUP_OK, SIM_NO_CGROUP, SIM_NOT_LIMITED, SIM_REFUSED };
enum sim_cgroup_result sim_set_cgroup_limit(const struct sim_card *card, const char *path,
                                            uint64_t soft, uint64_t hard);
enum sim_cgroup_result sim_get_cgroup_limit(const struct sim_card *card, const char *path,
                                            uint64_t *soft, uint64_t *hard, uint64_t *used);

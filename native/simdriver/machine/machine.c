/* Reading the machine's description. */
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "machine/state.h"

/* Where a container runtime mounts the machine, beside a marker for each card it hands over. */
#define CONTAINER_FOLDER "/dev/gpuslice-sim"

static struct sim_machine machine;

bool is_handed_over(const char *uuid) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/visible/%s", machine.folder, uuid);
    return access(path, F_OK) == 0;
}

static bool is_visible(const struct sim_card *card) {
    char node[32];
    snprintf(node, sizeof node, "/dev/nvidia%d", card->number);
    return !machine.in_container || is_handed_over(card->uuid) ||
           (card->mig && access(node, F_OK) == 0);
}

/* The lines that follow a card's own. */
static void read_details(FILE *file, struct sim_card *card) {
    unsigned peer, value;
    while (fscanf(file, " link %u", &peer) == 1)
        if (card->link_count < SIM_MOST_LINKS)
            card->links[card->link_count++] = (unsigned char)peer;
    while (fscanf(file, " way %u %u", &peer, &value) == 2)
        card->paths[peer % SIM_MOST_CARDS] = (unsigned char)value;
    struct sim_profile each;
    while (fscanf(file, " profile %u %u %u %u %u %u %23s", &each.kind, &each.compute_slices,
                  &each.size, &each.most, &each.starts, &each.memory_mib, each.name) == 7)
        if (card->profile_count < SIM_MOST_PROFILES) card->profiles[card->profile_count++] = each;
}

static bool read_cards(const char *path) {
    FILE *file = fopen(path, "re");
    if (!file) return false;
    unsigned long long context_mib, context_ms, first_launch_ms, reserved, preused;
    long long total;
    int mig, idle_keeps_owner;
    bool readable =
        fscanf(file, "gpuslice-sim 4 driver %31s context %llu %llu kernels %llu %d", machine.driver,
               &context_mib, &context_ms, &first_launch_ms, &idle_keeps_owner) == 5 &&
        sscanf(machine.driver, "%d.%d", &machine.driver_major, &machine.driver_minor) >= 1;
    machine.in_container = is_handed_over("");
    for (int number = 0; readable && number < SIM_MOST_CARDS; number++) {
        struct sim_card card = {.number = number};
        if (fscanf(file, " card %47s %31s %lld %llu %llu %d %d %d.%d %95[^\n]", card.uuid,
                   card.bus_id, &total, &reserved, &preused, &mig, &card.compute_mode,
                   &card.capability_major, &card.capability_minor, card.model) != 10)
            break;
        card.size_known = total >= 0;
        /* A card that cannot tell its size shares the host's memory. */
        card.total = (card.size_known ? (uint64_t)total : 128 * 1024) * SIM_MIB;
        card.reserved = reserved * SIM_MIB;
        card.preused = preused * SIM_MIB;
        card.mig = mig;
        read_details(file, &card);
        machine.host_card_count++;
        if (is_visible(&card)) machine.cards[machine.card_count++] = card;
    }
    fclose(file);
    if (!readable) return false;
    machine.context_bytes = context_mib * SIM_MIB;
    machine.context_ns = context_ms * 1000000;
    machine.first_launch_ns = first_launch_ms * 1000000;
    machine.idle_keeps_owner = idle_keeps_owner;
    return true;
}

static void open_machine(void) {
    const char *folder = getenv("GPUSLICE_SIM_DIR");
    machine.folder = folder ? strdup(folder) : CONTAINER_FOLDER;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/cards", machine.folder);
    if (read_cards(path) && open_state(machine.folder) && !state->seeded) sim_seed_instances(path);
}

const struct sim_machine *sim_machine(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_machine);
    return state ? &machine : NULL;
}

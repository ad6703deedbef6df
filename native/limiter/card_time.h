/* How long this process has really had a card, from NVML's samples or the agent's reading of them.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Where the last look ended. All zeros is a valid start. */
struct card_time {
    int64_t known_until; /* a time of day */
    uint64_t agents_total;
    unsigned workload_percent;
    int64_t workload_seen_at;
};

struct card_news {
    bool restarted; /* the time since the last look will never be known */
    int64_t busy;   /* since the last look, or 0 if there is no new sample */
    bool others_idle;
};

struct card_news card_time_look(int card, struct card_time *last);

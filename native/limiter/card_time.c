#include "card_time.h"

#include <stdlib.h>
#include <unistd.h>

#include "measure.h"
#include "process.h"
#include "readings_file.h"
#include "usage_file.h"

/* The driver keeps few samples, and rounds them to whole percents. */
#define LONGEST_GAP (2 * SECOND)
#define LONGEST_SAMPLE SECOND
#define IDLE_PERCENT 5

static unsigned workload_percent(const nvmlProcessUtilizationSample_t *samples, unsigned count) {
    pid_t pids[SLOT_COUNT];
    int slots = usage_slots();
    unsigned percent = 0;
    usage_find_processes(slots, pids);
    for (int slot = 0; slot < slots; slot++) {
        const nvmlProcessUtilizationSample_t *latest = NULL;
        for (unsigned at = 0; pids[slot] && at < count; at++)
            if ((pid_t)samples[at].pid == pids[slot] &&
                (!latest || samples[at].timeStamp > latest->timeStamp))
                latest = &samples[at];
        if (latest) percent += latest->smUtil;
    }
    return percent;
}

static bool look_in_nvml(int card, struct card_time *last, struct card_news *news) {
    unsigned count, found = 0, sum = 0, pid = (unsigned)getpid();
    uint64_t since = (uint64_t)last->known_until / 1000, until = since;
    nvmlProcessUtilizationSample_t *samples = measure_card_time(card, since, &count);
    if (!samples) return false;
    for (unsigned at = 0; at < count; at++) {
        if (samples[at].pid != pid || samples[at].timeStamp <= since || samples[at].smUtil > 100)
            continue;
        if (samples[at].timeStamp > until) until = samples[at].timeStamp;
        sum += samples[at].smUtil;
        found++;
    }
    int64_t now = time_of_day();
    if (found && until <= (uint64_t)now / 1000 + 1000) {
        news->busy = (int64_t)((until - since) * 10 * sum / found);
        last->known_until = (int64_t)until * 1000;
    }
    unsigned percent = limits()->burst && count ? workload_percent(samples, count) : 0;
    if (percent) last->workload_percent = percent, last->workload_seen_at = now;
    free(samples);
    return true;
}

static bool look_in_readings(int card, struct card_time *last, struct card_news *news) {
    struct readings *readings = readings_latest();
    if (!readings) return false;
    uint64_t pid = (uint64_t)getpid();
    for (struct process_reading *each = readings->processes; readings->count--; each++) {
        if (each->card != (uint64_t)card || each->pid != pid) continue;
        if (each->busy_nanoseconds > last->agents_total && !news->restarted) {
            news->busy = (int64_t)(each->busy_nanoseconds - last->agents_total);
            last->known_until = readings->taken_at;
        }
        last->agents_total = each->busy_nanoseconds;
    }
    news->others_idle = limits()->burst && readings->others_percent[card] <= IDLE_PERCENT;
    free(readings);
    return true;
}

struct card_news card_time_look(int card, struct card_time *last) {
    int64_t now = time_of_day();
    struct card_news news = {.restarted = (uint64_t)(now - last->known_until) > LONGEST_GAP};
    if (news.restarted) last->known_until = now;
    if (!look_in_nvml(card, last, &news) && look_in_readings(card, last, &news)) return news;
    unsigned ours = now - last->workload_seen_at < LONGEST_SAMPLE ? last->workload_percent : 0, all;
    news.others_idle =
        limits()->burst && measure_utilisation(card, &all) && all <= ours + IDLE_PERCENT;
    return news;
}

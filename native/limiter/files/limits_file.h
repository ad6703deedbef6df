/* The limits file, which says what this workload may use. docs/formats.md has its format. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define MOST_CARDS 16
#define UUID_PREFIX "GPU-"
#define UUID_DIGITS 36 /* with their dashes */
#define UUID_SIZE (sizeof UUID_PREFIX + UUID_DIGITS)
#define NO_LIMIT UINT64_MAX
#define NOT_GRANTED (-1)

struct limits {
    char usage_path[4096];
    char readings_path[4096]; /* empty without an agent */
    bool in_container;
    bool any_share, burst;
    int card_count;
    struct {
        char uuid[UUID_SIZE];
        uint64_t bytes;
        int share; /* percent of the card's time, or 0 for no cap */
    } cards[MOST_CARDS];
};

/* NULL, after one message on stderr, if the file is missing or wrong in any way. */
const struct limits *limits(void);

/* Without the prefix, which NVML leaves out on a Jetson. */
const char *uuid_digits(const char *uuid);

/* A card's position in the file, which is how the rest of the limiter names it. */
int card_with_uuid(const char *uuid);

/* For what stops a workload from using its cards at all. */
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define JOB_HAS_ENDED                                                                              \
    "no GPU can be used, because the job that started this process has ended; start it with a "    \
    "`gpuslice run` of its own"

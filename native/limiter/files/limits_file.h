/* The limits file, which says what this workload may use. docs/formats.md has its format. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define MOST_CARDS 16
#define UUID_PREFIX "GPU-"
#define UUID_DIGITS 36 /* with their dashes */
#define UUID_SIZE (sizeof UUID_PREFIX + UUID_DIGITS)
#define NO_LIMIT UINT64_MAX
#define NOT_GRANTED (-1)

/* What is atomic here may change whenever any thread calls limits_refresh. */
struct limits {
    char usage_path[4096];
    char readings_path[4096]; /* empty without an agent */
    bool in_container;
    atomic_bool any_share, burst;
    int card_count;
    struct {
        char uuid[UUID_SIZE];
        _Atomic uint64_t bytes;
        atomic_int share; /* percent of the card's time, or 0 for no cap */
    } cards[MOST_CARDS];
};

/* NULL, after one message on stderr, if the file is missing or wrong in any way. */
const struct limits *limits(void);

/* A resize rewrites the file in place, and so changes the checksum in it, which we have mapped.
 * What was decided under one stamp holds for as long as limits_stamp gives the same. */
extern const _Atomic uint64_t *_Atomic limits_stamp_place __attribute__((visibility("hidden")));
static inline uint64_t limits_stamp(void) { return *limits_stamp_place; }

/* Reads the file again if it has changed. limits() is then no older than the stamp returned. */
uint64_t limits_refresh(void);

/* Without the prefix, which NVML leaves out on a Jetson. */
const char *uuid_digits(const char *uuid);

/* A card's position in the file, which is how the rest of the limiter names it. */
int card_with_uuid(const char *uuid);

/* For what stops a workload from using its cards at all. */
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define JOB_HAS_ENDED                                                                              \
    "no GPU can be used, because the job that started this process has ended; start it with a "    \
    "`gpuslice run` of its own"

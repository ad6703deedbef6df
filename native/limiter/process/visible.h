/* CUDA_VISIBLE_DEVICES in the environment.
 *
 * Under `gpuslice run` a program sees numbers in it, which only the limiter takes for the granted
 * cards. So it travels between processes as UUIDs, and one that loses the limiter on the way still
 * keeps to its own cards. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define VISIBLE "CUDA_VISIBLE_DEVICES"

/* The bytes that visible_for_child needs, or 0 if `given` will do as it is. */
size_t visible_room(char *const *given);

/* Both are safe after vfork and in a signal handler. */
char **visible_for_child(char *const *given, void *room);

/* NULL unsets it. Unlike setenv, it frees and moves nothing that another thread may be reading. */
bool visible_set(const char *value);

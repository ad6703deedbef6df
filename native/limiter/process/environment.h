/* What `gpuslice run` put into the environment, kept from the process's start for its children.
 *
 * A child gets the limiter first in LD_PRELOAD, the same limits file, and whichever GPUSLICE_
 * variables it lacks. GPUSLICE_LIBRARY_PATH goes first in LD_LIBRARY_PATH, for a driver that is
 * not where the loader looks. In a container there is nothing to keep. */
#pragma once

#include <stddef.h>

/* NULL if the process was not started with one. */
const char *environment_limits_path(void);

/* The bytes that environment_for_child needs, or 0 if `given` will do as it is. */
size_t environment_room(char *const *given);

/* Both are safe after vfork and in a signal handler. */
char **environment_for_child(char *const *given, void *room);

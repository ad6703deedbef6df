/* What we need of the C library that cannot simply be called. */
#pragma once

typedef void *dlsym_function(void *, const char *);

/* Ours hides it. */
dlsym_function *real_dlsym(void);

/* pthread_atfork, less its hard link to a symbol that musl lacks. */
void call_in_forked_children(void function(void));

/* What we need of the C library that cannot simply be called. */
#pragma once

#include <stdbool.h>

typedef void *dlsym_function(void *, const char *);

/* A sanitizer's runtime calls dlsym while it is starting, when instrumented code would crash. */
#define BEFORE_SANITIZERS __attribute__((no_sanitize_address, no_sanitize_thread))

/* Ours hides it. */
dlsym_function *real_dlsym(void);

bool in_same_library(const void *one_address, const void *other_address);

/* pthread_atfork, less its hard link to a symbol that musl lacks. */
void call_in_forked_children(void function(void));

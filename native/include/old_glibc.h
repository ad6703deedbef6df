/* Our libraries are loaded into other people's images, whose glibc may be older than the one we
 * are built on. glibc 2.34 gave these calls new symbol versions; bind to the first ones. */
#pragma once

#if defined(__x86_64__)
#define FIRST_GLIBC "GLIBC_2.2.5"
#elif defined(__aarch64__)
#define FIRST_GLIBC "GLIBC_2.17"
#else
#error "gpuslice supports x86-64 and arm64"
#endif

#define USE_FIRST_VERSION(name) __asm__(".symver " #name "," #name "@" FIRST_GLIBC)

USE_FIRST_VERSION(dladdr);
USE_FIRST_VERSION(dlerror);
USE_FIRST_VERSION(dlopen);
USE_FIRST_VERSION(dlvsym);
USE_FIRST_VERSION(pthread_create);
USE_FIRST_VERSION(pthread_mutex_trylock);
USE_FIRST_VERSION(pthread_once);

#include "process/libc.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "old_glibc.h"

/* A musl program cannot load NVIDIA's driver, but it must still start. musl lacks these two. */
#pragma weak dlvsym
int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *) __attribute__((weak));

void call_in_forked_children(void function(void)) {
    if (__register_atfork) __register_atfork(NULL, NULL, function, NULL);
}

static bool holds(const struct dl_phdr_info *object, const void *address) {
    for (const ElfW(Phdr) *segment = object->dlpi_phdr;
         segment < object->dlpi_phdr + object->dlpi_phnum; segment++)
        if (segment->p_type == PT_LOAD &&
            (uintptr_t)address - object->dlpi_addr - segment->p_vaddr < segment->p_memsz)
            return true;
    return false;
}

static int holds_both(struct dl_phdr_info *object, size_t size, void *addresses) {
    (void)size;
    return holds(object, ((void **)addresses)[0]) && holds(object, ((void **)addresses)[1]);
}

bool in_same_library(const void *one_address, const void *other_address) {
    return dl_iterate_phdr(holds_both, (const void *[]){one_address, other_address});
}

static const ElfW(Dyn) * dynamic_section_if_libc(const struct dl_phdr_info *object) {
    for (int at = 0; at < object->dlpi_phnum && holds(object, dl_iterate_phdr); at++)
        if (object->dlpi_phdr[at].p_type == PT_DYNAMIC)
            return (const ElfW(Dyn) *)(object->dlpi_addr + object->dlpi_phdr[at].p_vaddr);
    return NULL;
}

static int find_in_musl(struct dl_phdr_info *object, size_t size, void *found) {
    (void)size;
    const ElfW(Sym) *symbol = NULL;
    const char *names = NULL;
    for (const ElfW(Dyn) *entry = dynamic_section_if_libc(object); entry && entry->d_tag; entry++) {
        if (entry->d_tag == DT_SYMTAB) symbol = (void *)(object->dlpi_addr + entry->d_un.d_ptr);
        if (entry->d_tag == DT_STRTAB) names = (void *)(object->dlpi_addr + entry->d_un.d_ptr);
    }
    if (!symbol || !names) return 0;
    while (strcmp(names + symbol->st_name, "dlsym") != 0) symbol++;
    *(uintptr_t *)found = object->dlpi_addr + symbol->st_value;
    return 1;
}

BEFORE_SANITIZERS dlsym_function *real_dlsym(void) {
    static _Atomic uintptr_t known;
    uintptr_t found = known;
    if (!found && dlvsym) found = (uintptr_t)dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
    if (!found && !dlvsym) dl_iterate_phdr(find_in_musl, &found);
    if (!found) abort();
    known = found;
    return (dlsym_function *)found;
}

/* starts WAY PROGRAM ARGUMENT: runs it by one of the C library's ways, with no environment. */
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define BY(way) if (strcmp(words[1], #way) == 0)

int main(int count, char **words) {
    char *program = words[2], **arguments = words + 2, *none[] = {NULL}, line[4096];
    pid_t child;
    if (count != 4) return 2;
    snprintf(line, sizeof line, "unset LD_PRELOAD; %s %s", program, words[3]);
    /* As a program does that sets its title. */
    for (char **entry = environ; *entry; entry++) memset(*entry, 'x', strlen(*entry));
    clearenv();
    BY(execve) execve(program, arguments, none);
    BY(execve_null) execve(program, arguments, environ);
    BY(execv) execv(program, arguments);
    BY(execvp) execvp(program, arguments);
    BY(execvpe) execvpe(program, arguments, none);
    BY(execl) execl(program, program, words[3], NULL);
    BY(execlp) execlp(program, program, words[3], NULL);
    BY(execle) execle(program, program, words[3], NULL, none);
    BY(fexecve) fexecve(open(program, O_RDONLY), arguments, none);
    BY(execveat) execveat(AT_FDCWD, program, arguments, none, 0);
    BY(vfork) if (vfork() == 0) _exit(execve(program, arguments, none));
    BY(posix_spawn) posix_spawn(&child, program, NULL, NULL, arguments, none);
    BY(posix_spawnp) posix_spawnp(&child, program, NULL, NULL, arguments, none);
    BY(system) return system(line) != 0;
    BY(popen) return pclose(popen(line, "w")) != 0;
    return wait(NULL) < 0;
}

/* Preloaded ahead of the guard. It lets one process make its ioctls with the guard or without it,
 * which removes the spread between processes, and it has the loops that are timed. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

int guarded = 1;

int ioctl(int fd, unsigned long request, void *argument) {
    static int (*guard)(int, unsigned long, void *);
    if (!guard) guard = dlsym(RTLD_NEXT, "ioctl");
    return guarded ? guard(fd, request, argument) : syscall(SYS_ioctl, fd, request, argument);
}

typedef int Launch(void *, int, int, int, int, int, int, int, void *, void **, void **);

int launch(Launch *call, void *kernel, int times) {
    int status = 0;
    while (times-- && !status) status = call(kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0);
    return status;
}

int allocate_and_free(int (*take)(uint64_t *, size_t), int (*give)(uint64_t), int times) {
    uint64_t pointer;
    while (times--)
        if (take(&pointer, 64 << 20) || give(pointer)) return 1;
    return 0;
}

int ask_for_sizes(int (*call)(size_t *, size_t *), int times) {
    size_t free, total;
    while (times--)
        if (call(&free, &total)) return 1;
    return 0;
}

/* Preloaded to record the driver's ioctls that make and free objects. Each line of $RECORDING has
 * the number, then in hex the argument and its parameters before the call, and both after it. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static char *hex(char *out, const unsigned char *bytes, size_t size) {
    out += sprintf(out, " :");
    for (size_t i = 0; i < size; i++) out += sprintf(out, "%02x", bytes[i]);
    return out;
}

int ioctl(int fd, unsigned long request, void *argument) {
    unsigned number = request & 0xFF, size = request >> 16 & 0x3FFF;
    int wanted = number == 0x27 || number == 0x29 || number == 0x2B || number == 0x4A;
    if ((request >> 8 & 0xFF) != 'F' || !wanted) return syscall(SYS_ioctl, fd, request, argument);

    uint32_t class = number == 0x2B ? ((uint32_t *)argument)[3] : 0;
    unsigned char *parameters = class ? ((unsigned char **)argument)[2] : NULL;
    size_t length = !parameters ? 0 : class == 0x40 ? 72 : class == 0x80 ? 4 : 0;
    char line[2048], *end = line + sprintf(line, "%u", number);
    end = hex(hex(end, argument, size), parameters, length);
    int result = syscall(SYS_ioctl, fd, request, argument);
    hex(hex(end, argument, size), parameters, length);
    FILE *file = fopen(getenv("RECORDING"), "a");
    fprintf(file, "%s\n", line);
    fclose(file);
    return result;
}

/* Calls generated code with every buffer between two pages without access rights. target_runner.py has the protocol. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum { GUARD = 1 << 20, PAGE = 4096, FILLER = 0xA5, MAX_ARGUMENTS = 11 };
typedef intptr_t word;

void entry(word, word, word, word, word, word, word, word, word, word, word);

struct buffer { uint8_t *region, *start; size_t region_size, size; int writable; };

static int32_t read_int32(void) {
    int32_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(2);
    return value;
}

static struct buffer read_buffer(int at_end) {
    struct buffer b;
    b.size = read_int32();
    b.writable = read_int32();
    b.region_size = (b.size + PAGE - 1) / PAGE * PAGE;
    b.region = (uint8_t *)mmap(0, b.region_size + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + GUARD;
    b.start = at_end ? b.region + b.region_size - b.size : b.region;
    mprotect(b.region, b.region_size, PROT_READ | PROT_WRITE);
    memset(b.region, FILLER, b.region_size);
    if (fread(b.start, 1, b.size, stdin) != b.size) exit(2);
    if (!b.writable) mprotect(b.region, b.region_size, PROT_READ);
    return b;
}

static void write_buffer(struct buffer b) {
    if (b.writable) {
        fwrite(b.start, 1, b.size, stdout);
        memset(b.start, FILLER, b.size);
        for (size_t n = 0; n < b.region_size; n++)
            if (b.region[n] != FILLER) fputs("out-of-bounds write next to a buffer\n", stderr), exit(1);
    }
    munmap(b.region - GUARD, b.region_size + 2 * GUARD);
}

int main(void) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}); /* or qemu leaves a file for each fault */
    for (int calls = read_int32(); calls > 0; calls--) {
        struct buffer buffers[MAX_ARGUMENTS];
        word a[MAX_ARGUMENTS] = {0};
        int at_end = read_int32(), buffer_count = read_int32(), argument_count = read_int32();
        for (int n = 0; n < buffer_count; n++) buffers[n] = read_buffer(at_end);
        for (int n = 0; n < argument_count; n++) {
            int base = read_int32();
            a[n] = read_int32() + (base < 0 ? 0 : (word)buffers[base].start);
        }
        entry(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
        for (int n = 0; n < buffer_count; n++) write_buffer(buffers[n]);
    }
    return 0;
}

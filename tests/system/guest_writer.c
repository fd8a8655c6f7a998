// Rewrites a file and checks what it reads back, until SIGTERM.
//
//   guest_writer FILE COUNT-FILE
//
// Write number N fills a block with N. Its place is N times STRIDE, in a file that starts with the writes from 0 on.
// What is read stays in memory, untouched, and is checked only much later. So a page that a migration has missed is found.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BLOCK = 4096, WORDS = BLOCK / 8, STRIDE = 37, KEPT = 512, WRITES_PER_FLUSH = 64 };

static _Alignas(BLOCK) uint64_t written[WORDS], kept[KEPT][WORDS];
static uint64_t expected[KEPT];
static volatile sig_atomic_t is_ending;

static void end(int number) { is_ending = number; }

static void check(int slot) {
  for (int word = 0; word < WORDS; word++)
    if (kept[slot][word] != expected[slot]) errx(1, "read %lu in place of %lu", kept[slot][word], expected[slot]);
}

int main(int count, char **words) {
  if (count != 3) errx(2, "usage: guest_writer FILE COUNT-FILE");
  int file = open(words[1], O_RDWR | O_DIRECT), progress = open(words[2], O_WRONLY | O_CREAT, 0600);
  if (file < 0 || progress < 0) err(1, "open");
  // A page fault would have the guest change the page itself, which QEMU sees with no log.
  if (mlock(kept, sizeof kept)) err(1, "mlock");
  signal(SIGTERM, end);
  uint64_t blocks = lseek(file, 0, SEEK_END) / BLOCK;
  for (uint64_t number = blocks; !is_ending; number++) {
    for (int word = 0; word < WORDS; word++) written[word] = number;
    if (pwrite(file, written, BLOCK, number * STRIDE % blocks * BLOCK) != BLOCK) err(1, "write");
    if (number % WRITES_PER_FLUSH == 0 && fsync(file)) err(1, "flush");
    char line[24];
    if (pwrite(progress, line, sprintf(line, "%lu\n", number), 0) < 0) err(1, "count");
    int slot = number % KEPT;
    check(slot);
    expected[slot] = number - random() % blocks;
    if (pread(file, kept[slot], BLOCK, expected[slot] * STRIDE % blocks * BLOCK) != BLOCK) err(1, "read");
  }
  for (int slot = 0; slot < KEPT; slot++) check(slot);
}

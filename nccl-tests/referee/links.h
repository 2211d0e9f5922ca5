// The device's end of a link with NCCL's proxy thread, in each of the three protocols.
#include "ranks.h"

enum { LL, LL128, SIMPLE };
enum { STEPS = 8, LL128_LINE_WORDS = 32, LL128_DATA_WORDS = 30, LL128_LINES_AT_ONCE = 16 };

typedef uint32_t Word;

// One direction of one channel to one peer, laid out as NCCL gives it to the device.
typedef struct {
  char *buffers[3];
  void *registrations[3];
  volatile uint64_t *tail, *head;
  uint64_t unused[4];
  volatile char *fifo;
  uint64_t step, unused_too[5];
} Link;

// How a message is cut: each piece takes `steps` slots of the link's buffer.
typedef struct { int protocol, steps; size_t slot_bytes; } Framing;

static int release_number, waits_for_done;

static size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

// A FIFO entry is a mode, an offset, a size and a pointer. The offset has 32 bits before 2.32.
static int has_wide_fifo(void) { return release_number >= 23200; }
static volatile char *fifo_entry(Link *link) { return link->fifo + link->step % STEPS * (has_wide_fifo() ? 32 : 24); }

// Send and receive share buffers, and the proxy says in the FIFO where each step lies.
static volatile Word *slot(Link *link, Framing framing) {
  volatile char *entry = fifo_entry(link);
  size_t offset = link->step % STEPS * framing.slot_bytes;
  if (framing.protocol == SIMPLE && *(volatile int *)entry == 1)
    offset = has_wide_fifo() ? *(volatile ssize_t *)(entry + 8) : *(volatile int *)(entry + 4);
  return (Word *)(link->buffers[framing.protocol] + offset);
}

static size_t lines(int protocol, size_t count) {
  return protocol == LL ? divide_up(count, 2) * 2 : divide_up(count, LL128_DATA_WORDS * LL128_LINES_AT_ONCE) * LL128_LINES_AT_ONCE;
}

static int has_room(Link *link, Framing framing) { return *link->head + STEPS >= link->step + framing.steps; }

// As on a GPU, the size comes first and the flags follow their data, so the proxy must wait for them.
static void put(Link *link, Framing framing, const Word *data, size_t count) {
  int protocol = framing.protocol, data_words = protocol == LL ? 1 : LL128_DATA_WORDS, line_words = protocol == LL ? 2 : LL128_LINE_WORDS;
  volatile Word *to = slot(link, framing);
  size_t words = protocol == SIMPLE ? count : lines(protocol, count) * line_words;
  *(volatile ssize_t *)(fifo_entry(link) + (has_wide_fifo() ? 16 : 8)) = words * sizeof(Word);
  if (protocol == SIMPLE) memcpy((Word *)to, data, count * sizeof(Word));
  for (size_t at = 0; protocol != SIMPLE && at < words; at += line_words) {
    for (size_t i = 0, from = at / line_words * data_words; i < (size_t)data_words; i++) to[at + i] = from + i < count ? data[from + i] : 0;
    if (protocol == LL128) to[at + data_words + 1] = 0;
    to[at + data_words] = link->step + 1;
  }
  atomic_thread_fence(memory_order_seq_cst);
  link->step += framing.steps;
  if (protocol != LL) *link->tail = link->step;
}

// Adds what has arrived to `sum`, and returns whether that is all. Like a GPU, the LL protocols take
// each line as soon as its flag shows, without waiting for the transport to report the receive done.
static int take(Link *link, Framing framing, Word *sum, size_t count, size_t *line) {
  int protocol = framing.protocol, data_words = protocol == LL ? 1 : LL128_DATA_WORDS, line_words = protocol == LL ? 2 : LL128_LINE_WORDS;
  if ((protocol == SIMPLE || waits_for_done) && *link->tail < link->step + framing.steps) return 0;
  atomic_thread_fence(memory_order_seq_cst);
  volatile Word *from = slot(link, framing);
  if (protocol == SIMPLE)
    for (size_t i = 0; i < count; i++) sum[i] += ((Word *)from)[i];
  for (; protocol != SIMPLE && *line < lines(protocol, count); ++*line) {
    volatile Word *words = from + *line * line_words;
    if (words[data_words] != (Word)(link->step + 1) || (protocol == LL128 && words[data_words + 1])) return 0;
    for (size_t i = 0, to = *line * data_words; i < (size_t)data_words && to + i < count; i++) sum[to + i] += words[i];
  }
  atomic_thread_fence(memory_order_seq_cst);
  *link->head = link->step += framing.steps;
  return 1;
}

// Reads a kernel's arguments as the device would, so that NCCL itself chooses every size and channel.
// The layouts are NCCL's own business, and so differ between releases.
#include "kernels.h"

#define AT(type, base, offset) (*(type *)((char *)(base) + (offset)))

static int is_address(uint64_t word) { return word >> 32 && !(word >> 47); }

// The channels follow the communicator in memory. Each begins with a pointer, the ring's neighbours,
// more pointers and the rank's place in the ring, of which the numbers are the same on all.
static Channel channel_of(uint64_t *comm, int id) {
  int index_at = release_number >= 22900 ? 4 : 3;
  uint64_t *word = comm, *first;
  while (*word <= (uint64_t)comm || *word > (uint64_t)comm + 4096) word++;
  first = (uint64_t *)*word;
  for (word = first + 4; !is_address(word[0]) || word[1] != first[1] || !is_address(word[2]) || (int)word[index_at] != (int)first[index_at];) word += 2;
  uint64_t *at = first + id * (word - first);
  int *ring = (int *)&at[1], *index = (int *)&at[index_at], *tree = index + 2;
  return (Channel){(Peer **)at[0], AT(int, comm, 4), *index, ring[0], ring[1], tree[1], {tree[2], tree[3], tree[4]}, &AT(int, comm, 16)};
}

static void read_all_reduce(const Channel *channel, int id, char *work) {
  static const size_t grain_words[] = {[LL] = 4, [LL128] = LL128_DATA_WORDS * LL128_LINES_AT_ONCE, [SIMPLE] = 128};
  int is_padded = release_number / 100 == 230, buffers_at = is_padded ? 24 : 8, counts_at = is_padded ? 80 : release_number >= 22300 ? 56 : 24;
  // The first channel, those in the middle and the last each have a count and a chunk size.
  int first = AT(uint8_t, work, 0), last = AT(uint8_t, work, 1), place = id == first ? 0 : id == last ? 2 : 1;
  size_t *counts = &AT(size_t, work, counts_at), offset = id == first ? 0 : counts[0] + (id - first - 1) * counts[1];
  size_t chunk = (counts[3] >> 21 * place & 0x1fffff) * grain_words[protocol];
  plan_all_reduce(channel, (Share){AT(Word *, work, buffers_at + 8) + offset, AT(Word *, work, buffers_at) + offset, counts[place], chunk, 0});
}

typedef struct __attribute__((aligned(16))) {
  char *data[2];  // in each pair, the send and then the receive
  size_t bytes[2];
  int peer[2];
  uint8_t channels, first_channel, parts[2], chunk_as_float[2];
} Exchange;

static void read_exchange(const Channel *channel, int id, const Exchange *work) {
  unsigned distance = (id - work->first_channel) & (work->channels - 1), part = distance;
  if (release_number < 22800) {
    part = 0;  // the distance with its bits reversed
    for (unsigned bit = 1; bit < work->channels; bit *= 2) part = 2 * part + !!(distance & bit);
  }
  for (int side = 0; side < 2; side++) {
    if (part >= work->parts[side]) continue;
    size_t bytes = work->bytes[side], each = divide_up(divide_up(bytes, work->parts[side]), 4096) * 4096, start = least(bytes, part * each);
    unsigned exponent = work->chunk_as_float[side] >> 3, mantissa = work->chunk_as_float[side] & 7;
    plan_p2p(channel, work->peer[side], !side, work->data[side] + start, least(each, bytes - start), exponent ? (8 + mantissa) << (exponent - 1) : mantissa);
  }
}

typedef struct { uint32_t next : 14, extends : 1, is_collective : 2, function : 15, offset; uint64_t works; } Batch;
typedef struct { uint64_t *comm, channels; uint8_t is_in_fifo; uint32_t fifo_mask; char *fifo; Batch batches[]; } Arguments;

static int launch(void *config, void *function, void *parameters, void **extra) {
  Arguments *arguments = extra[1];
  Batch *first = arguments->batches;
  for (uint64_t left = arguments->channels; left; left &= left - 1, first++) {
    int id = __builtin_ctzl(left);
    Channel channel = channel_of(arguments->comm, id);
    for (Batch *batch = first; batch; batch = batch->next ? batch + batch->next : NULL)
      for (uint64_t works = batch->works; works; works &= works - 1) {
        // The job puts no two collectives in one kernel.
        uint32_t offset = batch->offset + __builtin_ctzl(works) * sizeof(Exchange);
        char *work = arguments->is_in_fifo ? arguments->fifo + (offset & arguments->fifo_mask) : (char *)arguments + offset;
        batch->is_collective ? read_all_reduce(&channel, id, work) : read_exchange(&channel, id, (Exchange *)work);
      }
  }
  return (void)config, (void)function, (void)parameters, 0;
}

typedef struct { int peer : 30, protocol : 2; uint8_t kind, unused[3]; uint32_t data[2], bytes[2], chunk_bytes; } OldExchange;
typedef struct { uint64_t unused; Word *input, *output; uint64_t unused_too[2], chunk : 25, count : 39, last_chunk : 25, offset : 39; } OldAllReduce;
typedef struct {
  int32_t next;
  uint8_t function[2], is_last : 1, : 7, is_p2p_if_2;
  union { OldAllReduce all_reduce; OldExchange exchanges[16]; char whole[504]; };
} OldWork;

static uint64_t joined(const uint32_t halves[2]) { return (uint64_t)halves[0] << 32 | halves[1]; }

static int launch_before_2_22(void *config, void *function, void **arguments) {
  OldWork *works = *(OldWork **)arguments[2], *first = works;
  for (uint64_t left = *(uint64_t *)arguments[1]; left; left &= left - 1, first++) {
    Channel channel = channel_of(*(uint64_t **)arguments[0], __builtin_ctzl(left));
    for (OldWork *work = first; work; work = work->is_last ? NULL : works + work->next) {
      OldAllReduce *it = &work->all_reduce;
      if (work->is_p2p_if_2 != 2) plan_all_reduce(&channel, (Share){it->input + it->offset, it->output + it->offset, it->count, it->chunk, it->last_chunk});
      for (OldExchange *one = work->exchanges; work->is_p2p_if_2 == 2 && one < work->exchanges + 16; one++)
        if (one->kind) plan_p2p(&channel, one->peer, one->kind == 1, (char *)joined(one->data), joined(one->bytes), one->chunk_bytes);
    }
  }
  return (void)config, (void)function, 0;
}

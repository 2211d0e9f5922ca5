// The stand-in kernels: ring and tree all-reduce, send and receive. Each becomes lists of moves, which
// the rank's own thread plays side by side, as a GPU's warps would.
#include "links.h"

enum { TREE_ARITY = 3, RING_SLICES = 2, RING_SLICE_STEPS = 2, MAX_WARPS = 1024 };

// Adds `source` to what comes from some links, keeps that in `result` and passes it on. All are optional.
typedef struct {
  Link *from[TREE_ARITY], *to[TREE_ARITY];
  const Word *source;
  Word *result;
  size_t count;
} Move;

typedef struct {
  Framing framing;
  Move *moves;
  size_t planned, played, line[TREE_ARITY];
  int has_begun, has_taken[TREE_ARITY];
  Word *sum;
} Warp;

// A peer's links, by connection index: collectives use the first, send and receive the second.
typedef struct { Link send[2], receive[2]; } Peer;

typedef struct {
  Peer **peers;
  int ranks, ring_index, previous, next, parent, children[TREE_ARITY];
  const int *buffer_bytes;
} Channel;

// One channel's share of an all-reduce, in words. Only NCCL 2.21 names the ring's last chunk.
typedef struct { const Word *input; Word *output; size_t count, chunk, last_chunk; } Share;

static Warp warps[MAX_WARPS];
static int warp_count, protocol, uses_tree;

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static Warp *new_warp(const Channel *channel, int protocol, int steps) {
  if (warp_count == MAX_WARPS) FAIL("the stand-in plays at most %d links at once", MAX_WARPS);
  warps[warp_count] = (Warp){.framing = {protocol, steps, channel->buffer_bytes[protocol] / STEPS}};
  return &warps[warp_count++];
}

static void plan(Warp *warp, Move move, size_t offset, size_t count) {
  move.count = count;
  if (move.source) move.source += offset;
  if (move.result) move.result += offset;
  if (!(warp->planned & (warp->planned - 1))) warp->moves = realloc(warp->moves, (2 * warp->planned + 1) * sizeof move);
  warp->moves[warp->planned++] = move;
}

// Under Simple a chunk is two slices, of which the second may be empty.
static void plan_ring_chunk(Warp *warp, Move move, size_t offset, size_t count) {
  if (protocol != SIMPLE) return plan(warp, move, offset, count);
  size_t smallest = warp->framing.slot_bytes * RING_SLICE_STEPS / sizeof(Word) / 32, half = divide_up(count, 16 * RING_SLICES) * 16;
  size_t first = least(count, half > smallest ? half : smallest);
  plan(warp, move, offset, first);
  plan(warp, move, offset + first, count - first);
}

static void plan_ring(const Channel *channel, Share share) {
  Warp *warp = new_warp(channel, protocol, protocol == SIMPLE ? RING_SLICE_STEPS : 1);
  Link *in = channel->peers[channel->previous]->receive, *out = channel->peers[channel->next]->send;
  int n = channel->ranks;
  for (size_t done = 0; done < share.count; done += n * share.chunk) {
    size_t left = share.count - done, chunk = left >= n * share.chunk ? share.chunk : share.last_chunk ?: divide_up(left, 4 * n) * 4;
    for (int hop = 0; hop < 2 * n - 1; hop++) {
      size_t start = least(left, (channel->ring_index + 2 * n - 1 - hop) % n * chunk);
      Move move = {.from = {hop ? in : NULL}, .to = {hop < 2 * n - 2 ? out : NULL}, .source = hop < n ? share.input : NULL, .result = hop >= n - 1 ? share.output : NULL};
      plan_ring_chunk(warp, move, done + start, least(chunk, left - start));
    }
  }
}

static void plan_chunks(Warp *warp, Move move, size_t count, size_t chunk) {
  size_t done = 0;
  do plan(warp, move, done, least(chunk, count - done));
  while ((done += chunk) < count);
}

static void plan_tree(const Channel *channel, Share share) {
  Move up = {.source = share.input}, down = {.result = share.output};
  for (int i = 0; i < TREE_ARITY && channel->children[i] >= 0; i++)
    up.from[i] = channel->peers[channel->children[i]]->receive, down.to[i] = channel->peers[channel->children[i]]->send;
  if (channel->parent < 0) {
    memcpy(up.to, down.to, sizeof up.to), up.result = share.output;
  } else {
    up.to[0] = channel->peers[channel->parent]->send, down.from[0] = channel->peers[channel->parent]->receive;
    plan_chunks(new_warp(channel, protocol, 1), down, share.count, share.chunk);
  }
  plan_chunks(new_warp(channel, protocol, 1), up, share.count, share.chunk);
}

static void plan_all_reduce(const Channel *channel, Share share) {
  if (share.count && (!share.chunk || share.count >> 36)) FAIL("the stand-in cannot read the work of NCCL %d", release_number);
  if (share.count) (uses_tree ? plan_tree : plan_ring)(channel, share);
}

// An empty message still takes a step.
static void plan_p2p(const Channel *channel, int peer, int sends, char *data, size_t bytes, size_t chunk_bytes) {
  Peer *links = channel->peers[peer];
  Move move = sends ? (Move){.to = {&links->send[1]}, .source = (Word *)data} : (Move){.from = {&links->receive[1]}, .result = (Word *)data};
  plan_chunks(new_warp(channel, SIMPLE, 1), move, bytes / sizeof(Word), chunk_bytes / sizeof(Word));
}

static int play_move(Warp *warp) {
  Move *move = &warp->moves[warp->played];
  size_t bytes = move->count * sizeof(Word);
  int is_ready = 1;
  if (!warp->has_begun++) {
    warp->sum = realloc(warp->sum, bytes + 1);
    move->source ? memcpy(warp->sum, move->source, bytes) : memset(warp->sum, 0, bytes);
    for (int i = 0; i < TREE_ARITY; i++) warp->line[i] = 0, warp->has_taken[i] = !move->from[i];
  }
  for (int i = 0; i < TREE_ARITY; i++) is_ready &= !move->to[i] || has_room(move->to[i], warp->framing);
  if (!is_ready) return 0;
  for (int i = 0; i < TREE_ARITY; i++)
    is_ready &= warp->has_taken[i] = warp->has_taken[i] || take(move->from[i], warp->framing, warp->sum, move->count, &warp->line[i]);
  if (!is_ready) return 0;
  if (move->result) memcpy(move->result, warp->sum, bytes);
  for (int i = 0; i < TREE_ARITY && move->to[i]; i++) put(move->to[i], warp->framing, warp->sum, move->count);
  warp->has_begun = 0, warp->played++;
  return 1;
}

// Plays every move that need not wait, and returns whether any is left.
static int play(void) {
  int is_unfinished = 0;
  for (Warp *warp = warps; warp < warps + warp_count; warp++) {
    while (warp->played < warp->planned && play_move(warp)) {}
    is_unfinished |= warp->played < warp->planned;
  }
  return is_unfinished;
}

static void end_kernels(void) {
  for (; warp_count; warp_count--) free(warps[warp_count - 1].moves), free(warps[warp_count - 1].sum);
}

// A plugin that passes every call to the one at $INNER, and adds a line to the file $SPY_LOG for each
// receive comm that was used: the most receives that were posted at once, and the size of each message.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "net_abi.h"

enum { MAX_COMMS = 256, MAX_POSTED = 64, MAX_SIZES = 64 };

typedef struct {
  void *comm, *requests[MAX_POSTED];
  int posted, deepest, sizes[MAX_SIZES], size_count;
} Watch;

net_table_v12 ncclNetPlugin_v12 = {.name = "Spy"};
static const net_table_v12 *inner;
// One thread posts and tests, and it has stopped when another closes.
static Watch watches[MAX_COMMS];

static Watch *watch_of(void *comm) {
  for (Watch *watch = watches; watch < watches + MAX_COMMS; watch++)
    if (watch->comm == comm) return watch;
  return NULL;
}

static net_result irecv(void *comm, int count, void **data, size_t *sizes, int *tags, void **regions, void **parents, void **request) {
  net_result result = inner->irecv(comm, count, data, sizes, tags, regions, parents, request);
  Watch *watch = watch_of(comm) ?: watch_of(NULL);
  if (!*request) return result;
  watch->comm = comm, watch->requests[watch->posted++] = *request;
  if (watch->posted > watch->deepest) watch->deepest = watch->posted;
  return result;
}

static void note_size(Watch *watch, int size) {
  for (int i = 0; i < watch->size_count; i++)
    if (watch->sizes[i] == size) return;
  if (watch->size_count < MAX_SIZES) watch->sizes[watch->size_count++] = size;
}

static net_result test(void *request, int *done, int *sizes) {
  net_result result = inner->test(request, done, sizes);
  for (Watch *watch = watches; *done && watch < watches + MAX_COMMS; watch++)
    for (int i = 0; i < watch->posted; i++)
      if (watch->requests[i] == request) watch->requests[i] = watch->requests[--watch->posted], note_size(watch, *sizes);
  return result;
}

static net_result close_recv(void *comm) {
  Watch *watch = watch_of(comm);
  if (watch && watch->size_count && !watch->posted) {
    FILE *log = fopen(getenv("SPY_LOG"), "a");
    fprintf(log, "%d", watch->deepest);
    for (int i = 0; i < watch->size_count; i++) fprintf(log, " %d", watch->sizes[i]);
    fputc('\n', log), fclose(log);
  }
  if (watch) *watch = (Watch){0};
  return inner->close_recv(comm);
}

__attribute__((constructor)) static void wrap(void) {
  if (!getenv("INNER")) return;  // loaded only for its name
  inner = dlsym(dlopen(getenv("INNER"), RTLD_NOW), "ncclNetPlugin_v12");
  ncclNetPlugin_v12 = *inner;
  ncclNetPlugin_v12.name = "Spy";
  ncclNetPlugin_v12.irecv = irecv, ncclNetPlugin_v12.test = test, ncclNetPlugin_v12.close_recv = close_recv;
}

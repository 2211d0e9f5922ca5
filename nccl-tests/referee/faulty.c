// SPDX-License-Identifier: Apache-2.0
// A plugin that passes every call to the one at $INNER, except for the fault named in $FAULT.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "net_abi.h"

net_table_v12 ncclNetPlugin_v12 = {.name = "Faulty"};
static const net_table_v12 *inner;

static int fault(const char *name) { return !strcmp(getenv("FAULT") ?: "", name); }

// Stands for a slow data loader: the rank stops for a while before every so many sends.
enum { LATE_EVERY = 20, LATE_US = 100000 };

static net_result isend(void *comm, void *data, size_t size, int tag, void *region, void *parent, void **request) {
  static unsigned calls;
  *request = NULL;
  if (fault("error")) return NET_SYSTEM_ERROR;
  if (fault("stall") || (fault("busy") && ++calls % 3)) return NET_SUCCESS;
  if (fault("late") && ++calls % LATE_EVERY == 0) usleep(LATE_US);
  if (fault("first-byte") && size) ((char *)data)[0] ^= 1;
  if (fault("last-byte") && size) ((char *)data)[size - 1] ^= 1;
  if (fault("short") && size) size--;
  return inner->isend(comm, data, size, tag, region, parent, request);
}

// Shows a whole message with its first word wrong for a while, and only then reports it done. That is
// harmless under Simple, and wrong under the LL protocols, whose flags the GPU polls.
typedef struct { void *request; char *place; char staging[]; } Staged;

static net_result irecv_staged(void *comm, int count, void **data, size_t *sizes, int *tags, void **regions, void **parents, void **request) {
  Staged *staged = malloc(sizeof *staged + *sizes);
  staged->place = *data, staged->request = NULL;
  net_result result = inner->irecv(comm, count, &(void *){staged->staging}, sizes, tags, regions, parents, &staged->request);
  *request = staged->request ? (char *)staged + 1 : (free(staged), NULL);
  return result;
}

// A staged receive has an odd address, which the inner plugin's requests must not.
static net_result test_staged(void *request, int *done, int *sizes) {
  enum { SHOWN_FOR_US = 2000 };
  if (!((size_t)request & 1)) return inner->test(request, done, sizes);
  Staged *staged = (Staged *)((char *)request - 1);
  net_result result = inner->test(staged->request, done, sizes);
  if (*done && *sizes) {
    staged->staging[0] ^= 1;
    memcpy(staged->place, staged->staging, *sizes);
    usleep(SHOWN_FOR_US);
    staged->place[0] ^= 1;
  }
  if (*done) free(staged);
  return result;
}

// Leaks more descriptors than a comm can still have open in its farewell.
static net_result close_leaking(void *comm) {
  enum { LEAKED = 16 };
  for (int i = 0; i < LEAKED; i++)
    if (dup(STDERR_FILENO) < 0) return NET_SYSTEM_ERROR;
  return inner->close_send(comm);
}

__attribute__((constructor)) static void wrap(void) {
  if (!getenv("INNER")) return;  // loaded only for its name
  inner = dlsym(dlopen(getenv("INNER"), RTLD_NOW), "ncclNetPlugin_v12");
  ncclNetPlugin_v12 = *inner;
  ncclNetPlugin_v12.name = "Faulty";
  ncclNetPlugin_v12.isend = isend;
  if (fault("leak")) ncclNetPlugin_v12.close_send = close_leaking;
  if (fault("early-flags")) ncclNetPlugin_v12.irecv = irecv_staged, ncclNetPlugin_v12.test = test_staged;
}

// The stand-in for the CUDA runtime: device memory is host memory, and a kernel launch goes to work.h.
#include "work.h"

static void *nccl;

// Each allocation follows a page that holds its length.
static size_t *block_of(void *first_page) { return (size_t *)(((uintptr_t)first_page & ~4095UL) - 4096); }

static int allocate(char **out, size_t bytes) {
  size_t *block = mmap(NULL, bytes + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *block = bytes + 4096;
  *out = (char *)block + 4096;
  return 0;
}

// Freed memory stays inaccessible, so that a transport which touches it after deregMr faults.
static int release(void *memory) {
  if (memory) mmap(block_of(memory), *block_of(memory), PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return 0;
}

static int copy(void *to, void *from, size_t bytes) { return memcpy(to, from, bytes), 0; }
static int fill(void *to, int byte, size_t bytes) { return memset(to, byte, bytes), 0; }
static int call_now(void *stream, void (*function)(void *), void *argument) { return (void)stream, function(argument), 0; }
static int succeed(void) { return 0; }
static int zero(int *out) { return *out = 0, 0; }
static int one(int *out) { return *out = 1, 0; }
static int handle(long *out) { return *out = 8, 0; }
static int version(int *out) { return *out = 12080, 0; }
static int not_capturing(void *stream, int *status) { return (void)stream, *status = 0; }
static int bus_id(char *out, int room) { return snprintf(out, room, "0000:F0:00.0"), 0; }
static int same_pointer(void **out, void *in) { return *out = in, 0; }
static const char *error_text(void) { return "stand-in device"; }
static int function_attributes(void *out) { return memset(out, 0, 64), 0; }
// An A100's compute capability (75), multiprocessors (16) and shared memory (97), by CUDA's numbers and offsets.
static int attribute(int *out, int which) { return *out = which == 75 ? 8 : which == 16 ? 108 : which == 97 ? 163 << 10 : 0, 0; }
static int properties(char *out) { return memset(out, 0, 640), strcpy(out, "stand-in"), *(int *)(out + 360) = 8, *(int *)(out + 388) = 108, 0; }
static int entry_point(const char *name, void **out, long flags, int *status) {
  *out = !strcmp(name, "cuDeviceGetAttribute") ? (void *)attribute : !strcmp(name, "cuLaunchKernelEx") ? (void *)launch : (void *)succeed;
  return (void)flags, status ? zero(status) : 0;
}
static int entry_point_versioned(const char *name, void **out, int v, long flags, int *status) { return (void)v, entry_point(name, out, flags, status); }

// The first prefix that matches a CUDA runtime function names its stand-in.
static const struct { const char *prefix; void *function; } stand_ins[] = {
    {"cudaMalloc", allocate}, {"cudaHostAlloc", allocate}, {"cudaFree", release}, {"cudaMemcpy", copy}, {"cudaMemset", fill},
    {"cudaGetDeviceCount", one}, {"cudaGetDeviceProperties", properties}, {"cudaGetDevice", zero},
    {"cudaDeviceGetByPCIBusId", zero}, {"cudaDeviceGetPCIBusId", bus_id}, {"cudaDeviceGetAttribute", attribute},
    {"cudaDriverGetVersion", version}, {"cudaRuntimeGetVersion", version}, {"cudaGetErrorString", error_text},
    {"cudaStreamCreate", handle}, {"cudaEventCreate", handle}, {"cudaMemPoolCreate", handle}, {"cudaGetFuncBySymbol", handle},
    {"cudaStreamGetCaptureInfo", not_capturing}, {"cudaStreamIsCapturing", not_capturing},
    {"cudaLaunchHostFunc", call_now}, {"cudaHostGetDevicePointer", same_pointer}, {"cudaFuncGetAttributes", function_attributes},
    {"cudaGetDriverEntryPointByVersion", entry_point_versioned}, {"cudaGetDriverEntryPoint", entry_point},
    {"cudaLaunchKernelExC", launch_before_2_22}, {"cuda", succeed},
};

static void load(void) {
  struct link_map *map;
  if (!dlopen(getenv("REF_NVML"), RTLD_NOW) || !(nccl = dlopen(getenv("REF_LIBNCCL"), RTLD_NOW)) || dlinfo(nccl, RTLD_DI_LINKMAP, &map))
    FAIL("%s", dlerror());
  FILE *symbols = fopen(getenv("REF_SYMBOLS"), "r");
  char name[1024];
  for (size_t offset; fscanf(symbols, "%zx %*c %1023[^\n]", &offset, name) == 2;)
    for (size_t i = 0; i < sizeof stand_ins / sizeof *stand_ins; i++)
      if (!strncmp(name, stand_ins[i].prefix, strlen(stand_ins[i].prefix))) {
        redirect((char *)map->l_addr + offset, stand_ins[i].function);
        break;
      }
  fclose(symbols);
}

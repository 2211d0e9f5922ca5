// A profiler plugin that takes only collectives, which NCCL 2.27 does not expect beside a net plugin's events.
enum { COLLECTIVES = 1 << 1 };

static int event;

static int init(void **context, int *mask) { return *context = &event, *mask = COLLECTIVES, 0; }
static int start(void *context, void **handle) { return *handle = context, 0; }
static int ignore(void) { return 0; }

const struct { const char *name; void *functions[5]; } ncclProfiler_v3 = {"collectives", {init, start, ignore, ignore, ignore}};

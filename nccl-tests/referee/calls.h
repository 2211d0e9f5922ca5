// Counts a transport's system calls, by standing in for libc's wrappers. The program is linked with
// -rdynamic, so that libnccl and the plugin find these first. io_uring's calls are not seen.
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>

// Two of Braid's acknowledgements. Socket's size of a message fits too.
enum { LONGEST_CONTROL_WRITE = 64 };

// The slowed clock converts the times in some calls, so those go on to it, or else to libc.
#define NEXT(name) ({ static __typeof__(name) *next; next ?: (next = dlsym(RTLD_NEXT, #name)); })

static atomic_long calls, control_writes;

static long counted(long result) {
  atomic_fetch_add_explicit(&calls, 1, memory_order_relaxed);
  return result;
}

// A poll that finds nothing costs a spinning thread nothing.
static long counted_if_found(long result) { return result > 0 ? counted(result) : result; }

static long counted_write(long result) {
  if (result > 0 && result <= LONGEST_CONTROL_WRITE) atomic_fetch_add_explicit(&control_writes, 1, memory_order_relaxed);
  return counted_if_found(result);
}

ssize_t send(int fd, const void *data, size_t size, int flags) { return counted_write(syscall(SYS_sendto, fd, data, size, flags, NULL, 0L)); }
ssize_t sendmsg(int fd, const struct msghdr *header, int flags) { return counted_write(syscall(SYS_sendmsg, fd, header, flags)); }
ssize_t recv(int fd, void *data, size_t size, int flags) { return counted_if_found(syscall(SYS_recvfrom, fd, data, size, flags, NULL, NULL)); }
ssize_t recvmsg(int fd, struct msghdr *header, int flags) { return counted_if_found(syscall(SYS_recvmsg, fd, header, flags)); }
ssize_t read(int fd, void *data, size_t size) { return counted_if_found(syscall(SYS_read, fd, data, size)); }
ssize_t write(int fd, const void *data, size_t size) { return counted(syscall(SYS_write, fd, data, size)); }
int epoll_wait(int fd, struct epoll_event *events, int room, int ms) { return counted_if_found(NEXT(epoll_wait)(fd, events, room, ms)); }
int epoll_ctl(int fd, int change, int target, struct epoll_event *event) { return counted(syscall(SYS_epoll_ctl, fd, change, target, event)); }
int getsockopt(int fd, int level, int name, void *value, socklen_t *size) { return counted(NEXT(getsockopt)(fd, level, name, value, size)); }

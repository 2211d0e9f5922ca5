// SPDX-License-Identifier: Apache-2.0
//
// The binary interface between NCCL and a network plugin, versions 6 to 12.
// Only the layouts and the exported symbols are NCCL's; the names are Braid's.
// After a change, run ffi/generate.
#ifndef BRAID_NET_ABI_H
#define BRAID_NET_ABI_H

#include <stddef.h>
#include <stdint.h>

typedef int net_result;
static const net_result NET_SUCCESS = 0;
static const net_result NET_SYSTEM_ERROR = 2;
static const net_result NET_INTERNAL_ERROR = 3;
static const net_result NET_INVALID_ARGUMENT = 4;
static const net_result NET_INVALID_USAGE = 5;
static const net_result NET_REMOTE_ERROR = 6;

static const size_t NET_HANDLE_BYTES = 128;
static const size_t NET_MAX_REQUESTS = 32;
// From version 9, what irecv finds in `*request` when the GPU polls the buffer and needs no completion.
static const size_t NET_RECEIVE_IS_POLLED = 1;
static const int NET_PTR_HOST = 1;
static const int NET_DEVICE_HOST = 0;
// A traffic class, rail or plane that is not set.
static const int NET_UNSET = -1;

static const int NET_LOG_WARN = 2;
static const int NET_LOG_INFO = 3;
static const unsigned long NET_LOG_INIT = 0x1;
static const unsigned long NET_LOG_NET = 0x10;
typedef void (*net_logger)(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);

static const int NET_PROFILE_START = 0;
static const int NET_PROFILE_STOP = 1;
// The socket family of events, in its first version.
static const int64_t NET_PROFILE_SOCKET_ID = 0x20001;
static const uint8_t NET_PROFILE_SOCKET_EVENT = 1;
typedef struct {
  uint8_t kind;
  struct {
    int fd;
    int receiving;
    size_t length;
  } socket;
} net_socket_event;
typedef net_result (*net_profiler)(void **event, int action, void *parent, int64_t family, void *details);

typedef struct {
  int traffic_class;
} net_config;

// The physical devices behind a fused one.
typedef struct {
  int count;
  int devices[4];
} net_members_v9;

typedef struct {
  int count;
  int devices[8];
} net_members_v12;

typedef struct {
  char *name;
  char *pci_path;
  uint64_t guid;
  int pointer_kinds;
  int speed_mbit;
  int port;
  float latency_us;
  int max_comms;
  int max_grouped_receives;
} net_properties_v6;

typedef struct {
  char *name;
  char *pci_path;
  uint64_t guid;
  int pointer_kinds;
  int speed_mbit;
  int port;
  float latency_us;
  int max_comms;
  int max_grouped_receives;
  int device_kind;
  int device_version;
} net_properties_v7;

typedef struct {
  char *name;
  char *pci_path;
  uint64_t guid;
  int pointer_kinds;
  int registration_is_global;
  int speed_mbit;
  int port;
  float latency_us;
  int max_comms;
  int max_grouped_receives;
  int device_kind;
  int device_version;
} net_properties_v8;

typedef struct {
  char *name;
  char *pci_path;
  uint64_t guid;
  int pointer_kinds;
  int registration_is_global;
  int force_flush;
  int speed_mbit;
  int port;
  float latency_us;
  int max_comms;
  int max_grouped_receives;
  int device_kind;
  int device_version;
  net_members_v9 members;
  size_t max_p2p_bytes;
  size_t max_collective_bytes;
} net_properties_v9;

typedef struct {
  char *name;
  char *pci_path;
  uint64_t guid;
  int pointer_kinds;
  int registration_is_global;
  int force_flush;
  int speed_mbit;
  int port;
  float latency_us;
  int max_comms;
  int max_grouped_receives;
  int device_kind;
  int device_version;
  net_members_v9 members;
  size_t max_p2p_bytes;
  size_t max_collective_bytes;
  int max_multi_request;
} net_properties_v11;

typedef struct {
  char *name;
  char *pci_path;
  uint64_t guid;
  int pointer_kinds;
  int registration_is_global;
  int force_flush;
  int speed_mbit;
  int port;
  float latency_us;
  int max_comms;
  int max_grouped_receives;
  int device_kind;
  int device_version;
  net_members_v12 members;
  size_t max_p2p_bytes;
  size_t max_collective_bytes;
  int max_multi_request;
  int16_t rail;
  int16_t plane;
} net_properties_v12;

// Exported as ncclNetPlugin_v6.
typedef struct {
  const char *name;
  net_result (*init)(net_logger log);
  net_result (*devices)(int *count);
  net_result (*get_properties)(int device, net_properties_v6 *properties);
  net_result (*listen)(int device, void *handle, void **listener);
  net_result (*connect)(int device, void *handle, void **comm);
  net_result (*accept)(void *listener, void **comm);
  net_result (*reg_mr)(void *comm, void *data, int size, int kind, void **region);
  net_result (*reg_mr_dma_buf)(void *comm, void *data, size_t size, int kind, uint64_t offset, int fd, void **region);
  net_result (*dereg_mr)(void *comm, void *region);
  net_result (*isend)(void *comm, void *data, int size, int tag, void *region, void **request);
  net_result (*irecv)(void *comm, int count, void **data, int *sizes, int *tags, void **regions, void **request);
  net_result (*iflush)(void *comm, int count, void **data, int *sizes, void **regions, void **request);
  net_result (*test)(void *request, int *done, int *sizes);
  net_result (*close_send)(void *comm);
  net_result (*close_recv)(void *comm);
  net_result (*close_listen)(void *listener);
} net_table_v6;

// Exported as ncclNetPlugin_v7.
typedef struct {
  const char *name;
  net_result (*init)(net_logger log);
  net_result (*devices)(int *count);
  net_result (*get_properties)(int device, net_properties_v7 *properties);
  net_result (*listen)(int device, void *handle, void **listener);
  net_result (*connect)(int device, void *handle, void **comm, void **offload);
  net_result (*accept)(void *listener, void **comm, void **offload);
  net_result (*reg_mr)(void *comm, void *data, int size, int kind, void **region);
  net_result (*reg_mr_dma_buf)(void *comm, void *data, size_t size, int kind, uint64_t offset, int fd, void **region);
  net_result (*dereg_mr)(void *comm, void *region);
  net_result (*isend)(void *comm, void *data, int size, int tag, void *region, void **request);
  net_result (*irecv)(void *comm, int count, void **data, int *sizes, int *tags, void **regions, void **request);
  net_result (*iflush)(void *comm, int count, void **data, int *sizes, void **regions, void **request);
  net_result (*test)(void *request, int *done, int *sizes);
  net_result (*close_send)(void *comm);
  net_result (*close_recv)(void *comm);
  net_result (*close_listen)(void *listener);
  net_result (*get_device_mr)(void *comm, void *region, void **device_region);
  net_result (*irecv_consumed)(void *comm, int count, void *request);
} net_table_v7;

// Exported as ncclNetPlugin_v8.
typedef struct {
  const char *name;
  net_result (*init)(net_logger log);
  net_result (*devices)(int *count);
  net_result (*get_properties)(int device, net_properties_v8 *properties);
  net_result (*listen)(int device, void *handle, void **listener);
  net_result (*connect)(int device, void *handle, void **comm, void **offload);
  net_result (*accept)(void *listener, void **comm, void **offload);
  net_result (*reg_mr)(void *comm, void *data, size_t size, int kind, void **region);
  net_result (*reg_mr_dma_buf)(void *comm, void *data, size_t size, int kind, uint64_t offset, int fd, void **region);
  net_result (*dereg_mr)(void *comm, void *region);
  net_result (*isend)(void *comm, void *data, int size, int tag, void *region, void **request);
  net_result (*irecv)(void *comm, int count, void **data, int *sizes, int *tags, void **regions, void **request);
  net_result (*iflush)(void *comm, int count, void **data, int *sizes, void **regions, void **request);
  net_result (*test)(void *request, int *done, int *sizes);
  net_result (*close_send)(void *comm);
  net_result (*close_recv)(void *comm);
  net_result (*close_listen)(void *listener);
  net_result (*get_device_mr)(void *comm, void *region, void **device_region);
  net_result (*irecv_consumed)(void *comm, int count, void *request);
} net_table_v8;

// Exported as ncclNetPlugin_v9.
typedef struct {
  const char *name;
  net_result (*init)(net_logger log);
  net_result (*devices)(int *count);
  net_result (*get_properties)(int device, net_properties_v9 *properties);
  net_result (*listen)(int device, void *handle, void **listener);
  net_result (*connect)(int device, void *handle, void **comm, void **offload);
  net_result (*accept)(void *listener, void **comm, void **offload);
  net_result (*reg_mr)(void *comm, void *data, size_t size, int kind, void **region);
  net_result (*reg_mr_dma_buf)(void *comm, void *data, size_t size, int kind, uint64_t offset, int fd, void **region);
  net_result (*dereg_mr)(void *comm, void *region);
  net_result (*isend)(void *comm, void *data, size_t size, int tag, void *region, void **request);
  net_result (*irecv)(void *comm, int count, void **data, size_t *sizes, int *tags, void **regions, void **request);
  net_result (*iflush)(void *comm, int count, void **data, int *sizes, void **regions, void **request);
  net_result (*test)(void *request, int *done, int *sizes);
  net_result (*close_send)(void *comm);
  net_result (*close_recv)(void *comm);
  net_result (*close_listen)(void *listener);
  net_result (*get_device_mr)(void *comm, void *region, void **device_region);
  net_result (*irecv_consumed)(void *comm, int count, void *request);
  net_result (*make_vdevice)(int *device, net_members_v9 *members);
} net_table_v9;

// Exported as ncclNetPlugin_v10.
typedef struct {
  const char *name;
  net_result (*init)(net_logger log, net_profiler profile);
  net_result (*devices)(int *count);
  net_result (*get_properties)(int device, net_properties_v9 *properties);
  net_result (*listen)(int device, void *handle, void **listener);
  net_result (*connect)(int device, net_config *config, void *handle, void **comm, void **offload);
  net_result (*accept)(void *listener, void **comm, void **offload);
  net_result (*reg_mr)(void *comm, void *data, size_t size, int kind, void **region);
  net_result (*reg_mr_dma_buf)(void *comm, void *data, size_t size, int kind, uint64_t offset, int fd, void **region);
  net_result (*dereg_mr)(void *comm, void *region);
  net_result (*isend)(void *comm, void *data, size_t size, int tag, void *region, void *parent, void **request);
  net_result (*irecv)(void *comm, int count, void **data, size_t *sizes, int *tags, void **regions, void **parents, void **request);
  net_result (*iflush)(void *comm, int count, void **data, int *sizes, void **regions, void **request);
  net_result (*test)(void *request, int *done, int *sizes);
  net_result (*close_send)(void *comm);
  net_result (*close_recv)(void *comm);
  net_result (*close_listen)(void *listener);
  net_result (*get_device_mr)(void *comm, void *region, void **device_region);
  net_result (*irecv_consumed)(void *comm, int count, void *request);
  net_result (*make_vdevice)(int *device, net_members_v9 *members);
} net_table_v10;

// Exported as ncclNetPlugin_v11.
typedef struct {
  const char *name;
  net_result (*init)(void **context, uint64_t communicator, net_config *config, net_logger log, net_profiler profile);
  net_result (*devices)(int *count);
  net_result (*get_properties)(int device, net_properties_v11 *properties);
  net_result (*listen)(void *context, int device, void *handle, void **listener);
  net_result (*connect)(void *context, int device, void *handle, void **comm, void **offload);
  net_result (*accept)(void *listener, void **comm, void **offload);
  net_result (*reg_mr)(void *comm, void *data, size_t size, int kind, void **region);
  net_result (*reg_mr_dma_buf)(void *comm, void *data, size_t size, int kind, uint64_t offset, int fd, void **region);
  net_result (*dereg_mr)(void *comm, void *region);
  net_result (*isend)(void *comm, void *data, size_t size, int tag, void *region, void *parent, void **request);
  net_result (*irecv)(void *comm, int count, void **data, size_t *sizes, int *tags, void **regions, void **parents, void **request);
  net_result (*iflush)(void *comm, int count, void **data, int *sizes, void **regions, void **request);
  net_result (*test)(void *request, int *done, int *sizes);
  net_result (*close_send)(void *comm);
  net_result (*close_recv)(void *comm);
  net_result (*close_listen)(void *listener);
  net_result (*get_device_mr)(void *comm, void *region, void **device_region);
  net_result (*irecv_consumed)(void *comm, int count, void *request);
  net_result (*make_vdevice)(int *device, net_members_v9 *members);
  net_result (*finalize)(void *context);
  net_result (*set_net_attr)(void *context, void *hints);
} net_table_v11;

// Exported as ncclNetPlugin_v12.
typedef struct {
  const char *name;
  net_result (*init)(void **context, uint64_t communicator, net_config *config, net_logger log, net_profiler profile);
  net_result (*devices)(int *count);
  net_result (*get_properties)(int device, net_properties_v12 *properties);
  net_result (*listen)(void *context, int device, void *handle, void **listener);
  net_result (*connect)(void *context, int device, void *handle, void **comm, void **offload);
  net_result (*accept)(void *listener, void **comm, void **offload);
  net_result (*reg_mr)(void *comm, void *data, size_t size, int kind, void **region);
  net_result (*reg_mr_dma_buf)(void *comm, void *data, size_t size, int kind, uint64_t offset, int fd, void **region);
  net_result (*dereg_mr)(void *comm, void *region);
  net_result (*isend)(void *comm, void *data, size_t size, int tag, void *region, void *parent, void **request);
  net_result (*irecv)(void *comm, int count, void **data, size_t *sizes, int *tags, void **regions, void **parents, void **request);
  net_result (*iflush)(void *comm, int count, void **data, int *sizes, void **regions, void **request);
  net_result (*test)(void *request, int *done, int *sizes);
  net_result (*close_send)(void *comm);
  net_result (*close_recv)(void *comm);
  net_result (*close_listen)(void *listener);
  net_result (*get_device_mr)(void *comm, void *region, void **device_region);
  net_result (*irecv_consumed)(void *comm, int count, void *request);
  net_result (*make_vdevice)(int *device, net_members_v12 *members);
  net_result (*finalize)(void *context);
  net_result (*set_net_attr)(void *context, void *hints);
} net_table_v12;

#endif

// What both test doubles share: their log, and the types and functions of the CUDA driver that they use.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

// A line for the test to read, in the file that DOUBLE_LOG names.
inline void note(const std::string &line) {
  static const int file = getenv("DOUBLE_LOG") ? open(getenv("DOUBLE_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600) : -1;
  if (file >= 0 && write(file, (line + "\n").data(), line.size() + 1) < 0) abort();
}

inline void require(bool holds, const char *rule) {
  if (!holds) fprintf(stderr, "test double: broken rule: %s\n", rule), abort();
}

inline int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

struct CUctx_st;
struct CUstream_st;
struct CUevent_st;

extern "C" {
int cuCtxGetDevice(int *device);
int cuDeviceGetName(char *name, int size, int device);
int cuMemHostAlloc(void **memory, size_t size, unsigned flags);
int cuMemFreeHost(void *memory);
int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t size, CUstream_st *stream);
int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t size, CUstream_st *stream);
int cuLaunchHostFunc(CUstream_st *stream, void (*function)(void *), void *argument);
int cuStreamSynchronize(CUstream_st *stream);
// Only in the double: as if a kernel on this device had read out of bounds.
[[gnu::weak]] void double_fault(int device);
}

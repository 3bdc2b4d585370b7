// A test double of libcuda.so.1, with two devices. It is as lazy as the driver is allowed to be: work on a stream runs
// only when something waits for it. It ends the process on a copy that is out of bounds, unpinned, on the wrong device,
// or unordered against another stream's, and on freeing what is in use.
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "double.h"

using std::to_string;

struct CUctx_st {
  int device;
  bool has_faulted;
};

namespace {

constexpr int kOutOfMemory = 2, kNoDevice = 100, kIllegalAddress = 700;

struct Queue {
  std::deque<std::function<void()>> work;
  size_t queued = 0, done = 0;
  bool is_running = false;
};

// How far each queue must have come.
using Clock = std::map<std::shared_ptr<Queue>, size_t>;

struct Memory {
  int device;
  size_t size;
  std::shared_ptr<char[]> bytes;
  Clock last_use;
};

// Never destroyed, since threads may outlast `exit`.
auto &lock = *new std::mutex;
auto &progress = *new std::condition_variable;
auto &on_device = *new std::map<uint64_t, Memory>;
auto &pinned = *new std::map<uint64_t, Memory>;
CUctx_st contexts[2] = {{0, false}, {1, false}};
thread_local CUctx_st *current = nullptr;

CUctx_st &context() { return require(current, "a context is current"), *current; }
int status() { return context().has_faulted ? kIllegalAddress : 0; }

void run_until(const Clock &clock) {
  // Real streams run side by side, so one that is busy must not keep a free one from starting.
  std::deque<Clock::value_type> order;
  for (const auto &entry : clock) {
    const std::lock_guard held(lock);
    entry.first->is_running ? order.push_back(entry) : order.push_front(entry);
  }
  for (const auto &[queue, position] : order) {
    for (std::unique_lock held(lock); queue->done < position;) {
      if (queue->is_running) {
        progress.wait(held);
        continue;
      }
      const auto work = std::move(queue->work.front());
      queue->work.pop_front(), queue->is_running = true;
      held.unlock(), work(), held.lock();
      queue->is_running = false, queue->done++, progress.notify_all();
    }
  }
}

bool is_after(const Clock &now, const Clock &then) {
  for (const auto &[queue, position] : then) {
    const auto known = now.find(queue);
    if (queue->done < position && (known == now.end() || known->second < position)) return false;
  }
  return true;
}

int allocate(std::map<uint64_t, Memory> &all, size_t size, uint64_t *address) {
  static uint64_t next = 0xdead000000000000;  // No host pointer, so that reading it there crashes.
  const std::lock_guard held(lock);
  require(size > 0, "an allocation is not empty");
  if (status() || size > static_cast<size_t>(setting("DOUBLE_LARGEST_ALLOCATION", 1 << 30)))
    return status() ? status() : kOutOfMemory;
  const std::shared_ptr<char[]> bytes(new char[size]);
  std::memset(bytes.get(), 0x7f, size);
  *address = &all == &pinned ? reinterpret_cast<uint64_t>(bytes.get()) : next += 1ULL << 32;
  all[*address] = {context().device, size, bytes, {}};
  if (&all == &on_device) note("allocate " + to_string(context().device) + " " + to_string(size));
  return 0;
}

int release(std::map<uint64_t, Memory> &all, uint64_t address) {
  const std::lock_guard held(lock);
  require(all.count(address), "only what was allocated is freed, once");
  if (status()) return status();
  require(is_after({}, all[address].last_use), "memory is not freed while work on it is pending");
  if (&all == &on_device) note("free " + to_string(all[address].device));
  return all.erase(address), 0;
}

}  // namespace

struct CUstream_st {
  int device = context().device;
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  Clock clock;

  // With the lock held.
  void push(std::function<void()> work) {
    require(device == context().device, "a stream is used with its own device current");
    queue->work.push_back(std::move(work));
    clock[queue] = ++queue->queued;
  }

  // With the lock held, for the work that was pushed last.
  char *use(std::map<uint64_t, Memory> &all, uint64_t address, size_t size) {
    auto found = all.upper_bound(address);
    require(found != all.begin(), "a copy is between device memory and pinned memory");
    auto &[start, memory] = *--found;
    require(address + size <= start + memory.size, "a copy stays inside its allocation");
    require(&all == &pinned || memory.device == device, "device memory is used on its own device");
    require(is_after(clock, memory.last_use), "work on one buffer in two streams is ordered by an event");
    memory.last_use = {{queue, queue->queued}};
    return memory.bytes.get() + (address - start);
  }

  int copy(uint64_t device_address, const void *host_address, size_t size, bool is_upload) {
    const std::lock_guard held(lock);
    if (status()) return status();
    push({});
    char *there = use(on_device, device_address, size),
         *here = use(pinned, reinterpret_cast<uint64_t>(host_address), size);
    queue->work.back() = [=] {
      is_upload ? std::memcpy(there, here, size) : std::memcpy(here, there, size);
      if (is_upload) note("uploaded " + to_string(size));
    };
    return 0;
  }

  Clock now() {
    const std::lock_guard held(lock);
    return clock;
  }
};

struct CUevent_st {
  Clock clock;
};

extern "C" {

void double_fault(int device) { contexts[device].has_faulted = true; }

int cuInit(unsigned) { return setting("DOUBLE_GPUS", 2) ? 0 : kNoDevice; }
int cuDriverGetVersion(int *version) { return *version = setting("DOUBLE_DRIVER", 13000), 0; }
int cuDeviceGetCount(int *count) { return *count = setting("DOUBLE_GPUS", 2), 0; }
int cuDeviceGet(int *device, int id) { return *device = id, 0; }
int cuDeviceGetName(char *name, int size, int device) {
  return snprintf(name, size, "Double-%d", device * setting("DOUBLE_UNLIKE_GPUS", 0)), 0;
}
int cuDeviceGetAttribute(int *value, int attribute, int) { return *value = attribute == 75 ? 8 : 6, 0; }
int cuDevicePrimaryCtxRetain(CUctx_st **context, int device) { return *context = &contexts[device], 0; }
int cuCtxSetCurrent(CUctx_st *context) { return current = context, 0; }
int cuCtxGetDevice(int *device) { return *device = context().device, 0; }

int cuGetErrorName(int code, const char **name) {
  *name = code == kOutOfMemory ? "CUDA_ERROR_OUT_OF_MEMORY"
          : code == kNoDevice  ? "CUDA_ERROR_NO_DEVICE"
                               : "CUDA_ERROR_ILLEGAL_ADDRESS";
  return 0;
}
int cuGetErrorString(int, const char **text) { return *text = "said the double", 0; }

int cuMemAlloc_v2(uint64_t *address, size_t size) { return allocate(on_device, size, address); }
int cuMemFree_v2(uint64_t address) { return release(on_device, address); }
int cuMemHostAlloc(void **memory, size_t size, unsigned) {
  return allocate(pinned, size, reinterpret_cast<uint64_t *>(memory));
}
int cuMemFreeHost(void *memory) { return release(pinned, reinterpret_cast<uint64_t>(memory)); }
int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t size, CUstream_st *stream) {
  return stream->copy(to, from, size, true);
}
int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t size, CUstream_st *stream) {
  return stream->copy(from, to, size, false);
}

int cuStreamCreate(CUstream_st **stream, unsigned flags) {
  require(flags == 1, "a stream does not wait for a host's default stream");
  return status() ? status() : (*stream = new CUstream_st, 0);
}
int cuStreamDestroy_v2(CUstream_st *stream) {
  const std::lock_guard held(lock);
  require(status() || is_after({}, stream->clock), "a stream is idle when it is destroyed");
  return delete stream, 0;
}
int cuStreamSynchronize(CUstream_st *stream) { return run_until(stream->now()), status(); }
int cuLaunchHostFunc(CUstream_st *stream, void (*function)(void *), void *argument) {
  const std::lock_guard held(lock);
  return status() ? status() : (stream->push([=] { function(argument); }), 0);
}

int cuEventCreate(CUevent_st **event, unsigned) { return status() ? status() : (*event = new CUevent_st, 0); }
int cuEventDestroy_v2(CUevent_st *event) { return delete event, 0; }
int cuEventRecord(CUevent_st *event, CUstream_st *stream) { return event->clock = stream->now(), status(); }
int cuEventSynchronize(CUevent_st *event) { return run_until(event->clock), status(); }
int cuStreamWaitEvent(CUstream_st *stream, CUevent_st *event, unsigned) {
  const std::lock_guard held(lock);
  for (const auto &[queue, position] : event->clock) stream->clock[queue] = std::max(stream->clock[queue], position);
  return stream->push([clock = event->clock] { run_until(clock); }), status();
}
}

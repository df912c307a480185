// NCCL between the processes of one host. Each pair of ranks shares a Unix socket.
//
// An operation holds its stream until its peers have joined in, and a communicator's operations run in the
// order of their calls. So a missing peer or a wrong order hangs here as it would on GPUs.
//
// NCCL's manual promises an abort only of a nonblocking communicator, and says that a blocking one may hang.
// Here it does, for as long as one of its operations is unfinished.
#include <nccl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <atomic>
#include <bit>
#include <cstring>
#include <random>

#include "blocks.h"

using namespace emulator;

struct ncclComm {
  int rank;
  std::vector<int> outgoing, incoming;  // the two differ only for this rank itself
  bool blocking;
  Mark last_operation;
  std::atomic<ncclResult_t> error = ncclSuccess;

  int size() const { return outgoing.size(); }
};

namespace {

struct Transfer {
  int peer;
  char *bytes;
  size_t size;
};

// Its transfers all run at once, and `finish` afterwards. A group of calls makes one of these.
struct Operation {
  ncclComm *communicator = nullptr;
  Stream *stream = nullptr;
  std::vector<Transfer> sends, receives;
  std::vector<std::function<void()>> finish;
};

thread_local int group_depth = 0;
thread_local std::map<ncclComm *, Operation> grouped;
std::atomic<ncclResult_t> injected_error = ncclSuccess;
std::atomic<bool> aborts_hang = false;

size_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclFloat16: case ncclBfloat16: return 2;
    default: return 1;
  }
}

struct Bfloat16 {
  uint16_t bits;

  Bfloat16(float value) {
    auto wide = std::bit_cast<uint32_t>(value);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to the nearest, and ties to even
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// `parts` holds `count` elements from each rank in turn.
template <class Element, class Wide = Element>
void reduce_as(const std::string &parts, char *out, size_t count, ncclRedOp_t op) {
  auto in = reinterpret_cast<const Element *>(parts.data());
  size_t total = parts.size() / sizeof(Element);
  for (size_t i = 0; i < count; i++) {
    Wide result = in[i];
    for (size_t k = i + count; k < total; k += count) {
      Wide next = in[k];
      result = op == ncclMax ? std::max(result, next)
               : op == ncclMin ? std::min(result, next)
               : op == ncclProd ? result * next
                                : result + next;
    }
    reinterpret_cast<Element *>(out)[i] = Element(op == ncclAvg ? result / Wide(total / count) : result);
  }
}

auto reducer_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt8: return reduce_as<int8_t>;
    case ncclInt32: return reduce_as<int32_t>;
    case ncclUint32: return reduce_as<uint32_t>;
    case ncclInt64: return reduce_as<int64_t>;
    case ncclUint64: return reduce_as<uint64_t>;
    case ncclFloat16: return reduce_as<_Float16, float>;
    case ncclBfloat16: return reduce_as<Bfloat16, float>;
    case ncclFloat32: return reduce_as<float>;
    case ncclFloat64: return reduce_as<double>;
    default: return reduce_as<uint8_t>;
  }
}

void exchange(const Operation &operation) {
  ncclComm &communicator = *operation.communicator;
  auto move = [&](const std::vector<Transfer> &transfers, int peer, bool sending) {
    for (auto [other, bytes, size] : transfers)
      for (size_t done = 0; other == peer && done < size && !communicator.error;) {
        ssize_t moved = sending ? send(communicator.outgoing[peer], bytes + done, size - done, MSG_NOSIGNAL)
                                : recv(communicator.incoming[peer], bytes + done, size - done, 0);
        if (moved > 0) done += moved;
        else if (moved == 0 || errno != EINTR) communicator.error = ncclRemoteError;
      }
  };
  std::vector<std::jthread> threads;
  for (int peer = 0; peer < communicator.size(); peer++) {
    threads.emplace_back([&, peer] { move(operation.sends, peer, true); });
    threads.emplace_back([&, peer] { move(operation.receives, peer, false); });
  }
  threads.clear();
  for (auto &step : operation.finish) step();
}

// One call of NCCL's, which adds to its group's operation.
struct Call {
  Lock lock;
  const char *name;
  Operation &operation;

  Call(const char *name, ncclComm *communicator, cudaStream_t stream) : name(name), operation(grouped[communicator]) {
    process.counts[name]++;
    group_depth++;
    operation.communicator = communicator;
    operation.stream = &use_stream(stream);
    order_after(*operation.stream, communicator->last_operation);
  }

  char *bytes(const void *pointer, size_t size, bool writes) {
    note_access(*operation.stream, pointer, size, writes, name);
    return bytes_at(pointer);
  }

  void send(int peer, const void *source, size_t size, size_t offset = 0) {
    operation.sends.push_back({peer, bytes(static_cast<const char *>(source) + offset, size, false), size});
  }

  // Into a buffer first, since the target may also be a source.
  void receive(int peer, void *target, size_t size, size_t offset = 0) {
    auto buffer = std::make_shared<std::string>(size, '\0');
    char *out = bytes(static_cast<char *>(target) + offset, size, true);
    operation.receives.push_back({peer, buffer->data(), size});
    operation.finish.push_back([=] { buffer->copy(out, size); });
  }

  void reduce(void *target, size_t count, ncclDataType_t type, ncclRedOp_t op) {
    size_t size = count * size_of(type);
    auto parts = std::make_shared<std::string>(size * operation.communicator->size(), '\0');
    char *out = bytes(target, size, true);
    for (int peer = 0; peer < operation.communicator->size(); peer++)
      operation.receives.push_back({peer, parts->data() + peer * size, size});
    operation.finish.push_back([=] { reducer_of(type)(*parts, out, count, op); });
  }
};

// In the abstract namespace, which leaves no file.
sockaddr_un address_of(const ncclUniqueId &id, int rank) {
  sockaddr_un address{AF_UNIX};
  std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "cudarpc-emulator-%.32s-%d", id.internal, rank);
  return address;
}

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

}  // namespace

extern "C" {

void emulator_fail_nccl(ncclResult_t error) { injected_error = error; }
void emulator_hang_nccl_aborts(bool hang) { aborts_hang = hang; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

// Each rank dials every rank, itself too, and sends on the sockets that it dialled.
static ncclResult_t connect_all(ncclComm *communicator, ncclUniqueId id) {
  int rank = communicator->rank, size = communicator->size();
  int listener = new_socket();
  sockaddr_un own = address_of(id, rank);
  if (bind(listener, reinterpret_cast<sockaddr *>(&own), sizeof own) || listen(listener, size))
    return ncclSystemError;
  double deadline = now() + 120;
  for (int peer = 0; peer < size; peer++) {
    int dialled = communicator->outgoing[peer] = new_socket();
    sockaddr_un address = address_of(id, peer);
    while (connect(dialled, reinterpret_cast<sockaddr *>(&address), sizeof address)) {
      if (now() > deadline) return ncclRemoteError;
      usleep(1000);
    }
    send(dialled, &rank, sizeof rank, MSG_NOSIGNAL);
  }
  for (int accepted = 0; accepted < size; accepted++) {
    int peer, connection = TEMP_FAILURE_RETRY(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    if (recv(connection, &peer, sizeof peer, MSG_WAITALL) != sizeof peer) return ncclRemoteError;
    communicator->incoming.at(peer) = connection;
  }
  close(listener);
  Lock lock;
  process.counts["ncclCommInitRank"]++;
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *result, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
  bool blocking = !config || config->blocking != 0;
  auto communicator = *result = new ncclComm{rank, std::vector<int>(size, -1), std::vector<int>(size, -1), blocking};
  if (blocking) return connect_all(communicator, id);
  communicator->error = ncclInProgress;
  std::thread([=] {
    ncclResult_t connecting = ncclInProgress;
    communicator->error.compare_exchange_strong(connecting, connect_all(communicator, id));
  }).detach();
  return ncclInProgress;
}

ncclResult_t ncclCommInitRank(ncclComm_t *result, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(result, size, id, rank, nullptr);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *error) {
  if (!communicator) return ncclInvalidArgument;
  *error = injected_error ? injected_error : communicator->error;
  return ncclSuccess;
}

// The communicator and its descriptors stay, since operations may still be queued.
ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  if (!communicator) return ncclSuccess;  // torch passes null for one that it has aborted before
  while (aborts_hang) usleep(10000);
  if (Lock lock; communicator->blocking) reach(lock, communicator->last_operation);
  ncclResult_t connecting = ncclInProgress;
  communicator->error.compare_exchange_strong(connecting, ncclSuccess);
  for (auto &sockets : {communicator->outgoing, communicator->incoming})
    for (int connection : sockets) shutdown(connection, SHUT_RDWR);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  if (!communicator) return ncclSuccess;
  Lock lock;
  reach(lock, communicator->last_operation);
  return ncclCommAbort(communicator);
}

ncclResult_t ncclCommCount(ncclComm_t communicator, int *size) {
  *size = communicator->size();
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t communicator, int *rank) {
  *rank = communicator->rank;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group_depth) return ncclSuccess;
  Lock lock;
  for (auto &[communicator, operation] : grouped) {
    enqueue_on_thread(*operation.stream, [operation] { exchange(operation); });
    communicator->last_operation = operation.stream->mark();
  }
  grouped.clear();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void *source, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  Call(__func__, communicator, stream).send(peer, source, count * size_of(type));
  return ncclGroupEnd();
}

ncclResult_t ncclRecv(void *target, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  Call(__func__, communicator, stream).receive(peer, target, count * size_of(type));
  return ncclGroupEnd();
}

ncclResult_t ncclBroadcast(const void *source, void *target, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  Call call(__func__, communicator, stream);
  if (communicator->rank == root)
    for (int peer = 0; peer < communicator->size(); peer++) call.send(peer, source, count * size_of(type));
  call.receive(root, target, count * size_of(type));
  return ncclGroupEnd();
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t communicator,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}

ncclResult_t ncclReduce(const void *source, void *target, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t communicator, cudaStream_t stream) {
  Call call(__func__, communicator, stream);
  call.send(root, source, count * size_of(type));
  if (communicator->rank == root) call.reduce(target, count, type, op);
  return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void *source, void *target, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t communicator, cudaStream_t stream) {
  Call call(__func__, communicator, stream);
  for (int peer = 0; peer < communicator->size(); peer++) call.send(peer, source, count * size_of(type));
  call.reduce(target, count, type, op);
  return ncclGroupEnd();
}

ncclResult_t ncclReduceScatter(const void *source, void *target, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t communicator, cudaStream_t stream) {
  Call call(__func__, communicator, stream);
  size_t size = count * size_of(type);
  for (int peer = 0; peer < communicator->size(); peer++) call.send(peer, source, size, peer * size);
  call.reduce(target, count, type, op);
  return ncclGroupEnd();
}

ncclResult_t ncclAllGather(const void *source, void *target, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
  Call call(__func__, communicator, stream);
  size_t size = count * size_of(type);
  for (int peer = 0; peer < communicator->size(); peer++) {
    call.send(peer, source, size);
    call.receive(peer, target, size, peer * size);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclAlltoAll(const void *source, void *target, size_t count, ncclDataType_t type,
                          ncclComm_t communicator, cudaStream_t stream) {
  Call call(__func__, communicator, stream);
  size_t size = count * size_of(type);
  for (int peer = 0; peer < communicator->size(); peer++) {
    call.send(peer, source, size, peer * size);
    call.receive(peer, target, size, peer * size);
  }
  return ncclGroupEnd();
}
}

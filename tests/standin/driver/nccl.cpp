// NCCL between the processes of one machine. The host blocks until the data has arrived, which real NCCL's
// does not. On the stream's clock, a collective starts when all its ranks are ready, and lasts STANDIN_NCCL_US.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <limits>
#include <vector>

#include "mailbox.h"
#include "standin.h"

using namespace standin;

struct ncclComm {
  int rank;
  int size;
  Mailbox mailbox;
};

namespace {

// Between ncclGroupStart and ncclGroupEnd receiving is put off, so that two ranks can send to each other.
struct Group {
  int depth = 0;
  std::vector<std::function<void()>> receives;
  cudaStream_t stream = nullptr;
  bool has_work = false;
  ncclResult_t result = ncclSuccess;
};

thread_local Group group;

size_t width(ncclDataType_t type) {
  switch (type) {
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
      return 8;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
      return 4;
    case ncclFloat16:
    case ncclBfloat16:
      return 2;
    default:
      return 1;
  }
}

void refuse(const std::string& reason) {
  log_fault(reason);
  group.result = ncclInvalidUsage;
}

// A call outside any group is a group of its own. ncclGroupEnd finishes it.
void begin(const std::string& name, size_t bytes, cudaStream_t stream) {
  ncclGroupStart();
  if (stream_of(stream).capture) {
    refuse("the stand-in cannot capture a collective");
  }
  launch(stream, "nccl", name + " " + std::to_string(bytes));
  group.stream = stream;
  group.has_work = true;
}

void send(ncclComm_t comm, int receiver, const void* data, size_t bytes) {
  comm->mailbox.send(receiver, {idle_at(group.stream), std::string(static_cast<const char*>(data), bytes)});
}

void send_to_all(ncclComm_t comm, const void* data, size_t bytes) {
  for (int rank = 0; rank < comm->size; rank++) {
    send(comm, rank, data, bytes);
  }
}

void receive_now(ncclComm_t comm, int sender, void* data, size_t bytes) {
  Message message = comm->mailbox.receive(sender);
  if (message.bytes.size() != bytes) {
    refuse("the ranks disagree on a collective's size");
    return;
  }
  std::memcpy(data, message.bytes.data(), bytes);
  hold_until(group.stream, message.ready_at);
}

void receive(ncclComm_t comm, int sender, void* data, size_t bytes) {
  group.receives.push_back([=] { receive_now(comm, sender, data, bytes); });
}

template <class Number>
Number combine(Number left, Number right, ncclRedOp_t operation) {
  switch (operation) {
    case ncclMax:
      return std::max(left, right);
    case ncclMin:
      return std::min(left, right);
    case ncclSum:
      return left + right;
    default:
      refuse("the stand-in reduces only by sum, max and min");
      return left;
  }
}

// Every rank reduces in the order of the ranks, so all get the same bits.
template <class Number>
void receive_reduced(ncclComm_t comm, void* output, size_t count, ncclRedOp_t operation) {
  Number* result = static_cast<Number*>(output);
  receive_now(comm, 0, result, count * sizeof(Number));
  std::vector<Number> part(count);
  for (int rank = 1; rank < comm->size; rank++) {
    receive_now(comm, rank, part.data(), count * sizeof(Number));
    for (size_t index = 0; index < count && group.result == ncclSuccess; index++) {
      result[index] = combine(result[index], part[index], operation);
    }
  }
  if (fault_is("sum") && comm->rank == comm->size - 1 && count) {
    result[0] += 1;
  }
}

void receive_reduced(ncclComm_t comm, void* output, size_t count, ncclDataType_t type, ncclRedOp_t operation) {
  switch (type) {
    case ncclFloat32:
      return receive_reduced<float>(comm, output, count, operation);
    case ncclFloat64:
      return receive_reduced<double>(comm, output, count, operation);
    case ncclUint8:
      return receive_reduced<uint8_t>(comm, output, count, operation);
    case ncclInt32:
      return receive_reduced<int32_t>(comm, output, count, operation);
    case ncclInt64:
      return receive_reduced<int64_t>(comm, output, count, operation);
    default:
      refuse("the stand-in cannot reduce NCCL's type " + std::to_string(type));
  }
}

}  // namespace

// The generated stubs of the other collectives call this.
extern "C" ncclResult_t standin_nccl_lacks(const char* name) {
  log_fault(std::string("the stand-in has no ") + name);
  return ncclInvalidUsage;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int made = 0;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "%d.%d", getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  *comm = new ncclComm{rank, size, Mailbox(text_setting("STANDIN_MAIL") + "/" + id.internal, rank)};
  log("communicator", std::to_string(rank) + " of " + std::to_string(size));
  std::string place = text_setting("NCCL_HOSTID") + ":" + std::to_string(physical_device());
  for (int peer = 0; peer < size; peer++) {
    (*comm)->mailbox.send(peer, {0, place});
  }
  for (int peer = 0; peer < size; peer++) {
    if ((*comm)->mailbox.receive(peer).bytes == place && peer != rank) {
      log_fault("two ranks of a communicator share a GPU");
      return ncclInvalidUsage;
    }
  }
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  group.depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  group.depth--;
  if (group.depth > 0 || !group.has_work) {
    return ncclSuccess;
  }
  for (const auto& finish_receiving : group.receives) {
    finish_receiving();
  }
  keep_busy(group.stream, "STANDIN_NCCL_US");
  if (fault_is("hang")) {
    // As with a broken link between GPUs: the call returns, and its kernel never ends.
    hold_until(group.stream, std::numeric_limits<double>::infinity());
  }
  ncclResult_t result = group.result;
  group = {};
  return result;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  begin("all-reduce", bytes, stream);
  send_to_all(comm, input, bytes);
  group.receives.push_back([=] { receive_reduced(comm, output, count, type, operation); });
  return ncclGroupEnd();
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t bytes = count * width(type);
  begin("all-gather", bytes, stream);
  send_to_all(comm, input, bytes);
  for (int rank = 0; rank < comm->size; rank++) {
    receive(comm, rank, static_cast<char*>(output) + rank * bytes, bytes);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  begin("broadcast", bytes, stream);
  if (comm->rank == root) {
    send_to_all(comm, input, bytes);
  }
  receive(comm, root, output, bytes);
  return ncclGroupEnd();
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int receiver, ncclComm_t comm,
                      cudaStream_t stream) {
  begin("send", count * width(type), stream);
  send(comm, receiver, data, count * width(type));
  return ncclGroupEnd();
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int sender, ncclComm_t comm,
                      cudaStream_t stream) {
  begin("receive", count * width(type), stream);
  receive(comm, sender, data, count * width(type));
  return ncclGroupEnd();
}

extern "C" ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                                     ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  begin("all-to-all", bytes, stream);
  for (int rank = 0; rank < comm->size; rank++) {
    send(comm, rank, static_cast<const char*>(input) + rank * bytes, bytes);
    receive(comm, rank, static_cast<char*>(output) + rank * bytes, bytes);
  }
  return ncclGroupEnd();
}

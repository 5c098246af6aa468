// NCCL between processes of one machine. A message is a file in the folder $STUB_MAILBOX, so a send never blocks, and
// a call returns once its data has arrived. Without that folder the process has no peers, and calls are only counted.

// nccl.h includes CUDA's narrow types without using them, and they need headers that torch's wheels lack.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "stub.h"

struct ncclComm {
  std::string name;
  int rank, size;
  int splits = 0;
  std::map<std::string, long> messages;  // so far, by channel
};

namespace {

using Step = std::function<ncclResult_t()>;

constexpr size_t kItemSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // by ncclDataType_t
constexpr int kPollMicroseconds = 300;

thread_local int group_depth;
thread_local std::vector<Step> receives;  // of the open group, which makes all its sends first

// What both ends of a message must agree on. Real NCCL would hang, or mix up the data.
struct Header {
  char operation[16];
  size_t count, type;
};

struct Call {
  ncclComm_t comm;
  Header header;

  Call(ncclComm_t comm, const char* operation, size_t count, ncclDataType_t type) : comm(comm), header{{}, count, type} {
    strcpy(header.operation, operation);
  }

  size_t bytes() const { return header.count * kItemSizes[header.type]; }

  void send(const void* data, int to) const {
    std::string path = next_path(comm->rank, to, "sent"), partial = path + ".partial";
    std::ofstream(partial).write((const char*)&header, sizeof header).write((const char*)data, bytes());
    rename(partial.c_str(), path.c_str());
  }

  // Rank i gets the i-th part of `data` if `is_split`, and else all of it.
  void send_to_all(const void* data, bool is_split = false) const {
    for (int to = 0; to < comm->size; to++) send((const char*)data + is_split * to * bytes(), to);
  }

  ncclResult_t receive(void* data, int from) const {
    std::string path = next_path(from, comm->rank, "received");
    while (access(path.c_str(), F_OK)) usleep(kPollMicroseconds);
    Header sent;
    std::ifstream(path).read((char*)&sent, sizeof sent).read((char*)data, bytes());
    unlink(path.c_str());
    if (!memcmp(&sent, &header, sizeof sent)) return ncclSuccess;
    fprintf(stderr, "Rank %d of a group called %s of %zu (type %zu), but rank %d called %s of %zu (type %zu).\n",
            comm->rank, header.operation, header.count, header.type, from, sent.operation, sent.count, sent.type);
    return ncclInvalidUsage;
  }

  ncclResult_t receive_from_all(void* data) const {
    for (int from = 0; from < comm->size; from++)
      if (ncclResult_t error = receive((char*)data + from * bytes(), from)) return error;
    return ncclSuccess;
  }

  ncclResult_t receive_reduced(void* data, ncclRedOp_t op) const;

 private:
  // Sends and receives are matched apart from collectives, as in NCCL.
  std::string next_path(int from, int to, const char* end) const {
    std::string kind = strcmp(header.operation, "SendRecv") ? "-collective-" : "-p2p-";
    std::string channel = comm->name + kind + std::to_string(from) + "-" + std::to_string(to);
    return std::getenv("STUB_MAILBOX") + ("/" + channel) + "-" + std::to_string(comm->messages[channel + end]++);
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, sizeof wide);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to the nearest, ties to even
  }

  operator float() const {
    uint32_t wide = uint32_t(bits) << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
  }
};

// Each partial result is rounded to the type, as on a ring.
template <typename Item>
ncclResult_t reduce(const void* from_all, void* result, size_t count, int ranks, ncclRedOp_t op) {
  const Item* terms = static_cast<const Item*>(from_all);
  for (size_t at = 0; at < count; at++) {
    Item total = terms[at];
    for (int rank = 1; rank < ranks; rank++) {
      Item term = terms[rank * count + at];
      total = op == ncclMax    ? std::max(total, term)
              : op == ncclMin  ? std::min(total, term)
              : op == ncclProd ? Item(total * term)
                               : Item(total + term);
    }
    static_cast<Item*>(result)[at] = op == ncclAvg ? Item(total / ranks) : total;
  }
  return ncclSuccess;
}

ncclResult_t Call::receive_reduced(void* data, ncclRedOp_t op) const {
  static const std::map<size_t, decltype(&reduce<float>)> by_type = {
      {ncclInt8, reduce<int8_t>},      {ncclUint8, reduce<uint8_t>},     {ncclInt32, reduce<int32_t>},
      {ncclInt64, reduce<int64_t>},    {ncclFloat16, reduce<_Float16>},  {ncclFloat32, reduce<float>},
      {ncclFloat64, reduce<double>},   {ncclBfloat16, reduce<BFloat16>},
  };
  std::vector<char> terms(comm->size * bytes());
  if (ncclResult_t error = receive_from_all(terms.data())) return error;
  return by_type.at(header.type)(terms.data(), data, header.count, comm->size, op);
}

ncclResult_t transfer(const std::function<void()>& send, const Step& receive = [] { return ncclSuccess; }) {
  ncclGroupStart();
  if (has_values) send();
  receives.push_back(receive);
  return ncclGroupEnd();
}

}  // namespace

extern "C" {

// Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> made;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%d.%d", getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  *comm = new ncclComm{id.internal, rank, size};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
  stub_counts.splits++;
  struct Member { int color, key; } local{color, key};
  std::vector<Member> all{local};
  if (has_values) {
    Call call(parent, "CommSplit", 2, ncclInt32);
    all.resize(parent->size);
    call.send_to_all(&local);
    if (ncclResult_t error = call.receive_from_all(all.data())) return error;
  }
  int rank = 0, size = 0;
  for (Member member : all) size += member.color == color, rank += member.color == color && member.key < key;
  std::string name = parent->name + "." + std::to_string(parent->splits++) + "." + std::to_string(color);
  *comm = color == NCCL_SPLIT_NOCOLOR ? nullptr : new ncclComm{name, rank, size};
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }

// Transfers. A group of calls is one kernel in NCCL, and counts as one here.

ncclResult_t ncclGroupStart() { return group_depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (--group_depth || receives.empty()) return ncclSuccess;
  stub_counts.transfers++;
  ncclResult_t error = ncclSuccess;
  for (const Step& receive : receives)
    if (has_values && !error) error = receive();
  receives.clear();
  return error;
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int to, ncclComm_t comm, cudaStream_t) {
  return transfer([=] { Call(comm, "SendRecv", count, type).send(in, to); });
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int from, ncclComm_t comm, cudaStream_t) {
  return transfer([] {}, [=] { return Call(comm, "SendRecv", count, type).receive(out, from); });
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t) {
  Call call(comm, "AllReduce", count, type);
  return transfer([=] { call.send_to_all(in); }, [=] { return call.receive_reduced(out, op); });
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t) {
  Call call(comm, "ReduceScatter", count, type);
  return transfer([=] { call.send_to_all(in, true); }, [=] { return call.receive_reduced(out, op); });
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t) {
  Call call(comm, "AllGather", count, type);
  return transfer([=] { call.send_to_all(in); }, [=] { return call.receive_from_all(out); });
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t) {
  Call call(comm, "AlltoAll", count, type);
  return transfer([=] { call.send_to_all(in, true); }, [=] { return call.receive_from_all(out); });
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t) {
  Call call(comm, "Reduce", count, type);
  return transfer([=] { call.send(in, root); },
                  [=] { return comm->rank == root ? call.receive_reduced(out, op) : ncclSuccess; });
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t) {
  Call call(comm, "Gather", count, type);
  return transfer([=] { call.send(in, root); },
                  [=] { return comm->rank == root ? call.receive_from_all(out) : ncclSuccess; });
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t) {
  Call call(comm, "Broadcast", count, type);
  return transfer([=] { if (comm->rank == root) call.send_to_all(in); }, [=] { return call.receive(out, root); });
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
}

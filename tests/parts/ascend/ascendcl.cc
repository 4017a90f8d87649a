// A stand-in for the parts of AscendCL and Huawei's graph compiler that onnxruntime-cann calls.
// Device memory is host memory. Compiling and running go to ascend_backend.py, in the same process.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace {

constexpr int kOk = 0, kUnsupported = 200006, kNoDeviceOnThread = 107002;
constexpr uint32_t kGraphFailed = 0xFFFFFFFF;

// ascend_backend.py mirrors these two structs.
struct Tensor {
  size_t bytes, rank;
  int64_t dims[8];
};

struct Backend {
  int (*start)(const char* options);
  int (*parse)(const char* onnx, size_t bytes);
  int (*build)(int graph, const char* options);
  int (*count)(int model, bool output);
  int (*describe)(int model, bool output, size_t index, Tensor* tensor);
  int (*execute)(int model, int device, void** inputs, void** outputs);
} backend;

// As in AscendCL, each thread must select a device before it uses one.
thread_local int device = -1;

struct Buffer {
  void* data;
};
using Dataset = std::vector<Buffer*>;
struct Description {
  int model;
};
struct Dims {
  char name[128];
  size_t rank;
  int64_t dims[128];
};

Tensor Describe(const Description* description, bool output, size_t index) {
  Tensor tensor{};
  backend.describe(description->model, output, index, &tensor);
  return tensor;
}

std::vector<void*> Addresses(const Dataset& dataset) {
  std::vector<void*> addresses;
  for (const Buffer* buffer : dataset) addresses.push_back(buffer->data);
  return addresses;
}

template <typename T>
int Delete(T* object) {
  delete object;
  return kOk;
}

}  // namespace

extern "C" {

// The Python process that loads this library provides these.
int PyGILState_Ensure();
void PyGILState_Release(int state);
int PyRun_SimpleString(const char* code);

void standInSetBackend(const Backend* given) { backend = *given; }

int aclInit(const char*) {
  const int state = PyGILState_Ensure();
  const int failed = PyRun_SimpleString("__import__('ascend_backend')");
  PyGILState_Release(state);
  return failed;
}
int aclFinalize() { return kOk; }
const char* aclGetRecentErrMsg() { return "reported by the stand-in"; }

// Devices.
const char* aclrtGetSocName() { return "Ascend910B3"; }
int aclrtGetDeviceCount(uint32_t* count) {
  *count = 2;
  return kOk;
}
int aclrtSetDevice(int id) {
  device = id;
  return kOk;
}
int aclrtGetDevice(int* id) {
  *id = std::max(device, 0);
  return kOk;
}

// Memory.
int aclrtMallocHost(void** data, size_t bytes) { return posix_memalign(data, 4096, bytes); }
int aclrtMalloc(void** data, size_t bytes, int) { return aclrtMallocHost(data, bytes); }
int aclrtFreeHost(void* data) {
  free(data);
  return kOk;
}
int aclrtFree(void* data) { return aclrtFreeHost(data); }
int aclrtMemcpy(void* to, size_t, const void* from, size_t bytes, int kind) {
  std::ofstream(std::string(getenv("ASCEND_STAND_IN")) + "/events", std::ios::app)
      << "{\"step\": \"copy\", \"kind\": " << kind << ", \"bytes\": " << bytes << "}\n";
  memcpy(to, from, bytes);
  return kOk;
}
int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes, int kind, void*) {
  return aclrtMemcpy(to, room, from, bytes, kind);
}
int aclrtMemsetAsync(void* to, size_t, int value, size_t bytes, void*) {
  memset(to, value, bytes);
  return kOk;
}

// Every call is done when it returns, so streams and events have nothing to wait for.
int aclrtCreateStream(char** stream) {
  *stream = new char;
  return kOk;
}
int aclrtCreateEvent(char** event) { return aclrtCreateStream(event); }
int aclrtDestroyStream(char* stream) { return Delete(stream); }
int aclrtDestroyEvent(char* event) { return Delete(event); }
int aclrtRecordEvent(void*, void*) { return kOk; }
int aclrtStreamWaitEvent(void*, void*) { return kOk; }
int aclrtSynchronizeDevice() { return kOk; }
int aclrtSynchronizeEvent(void*) { return kOk; }
int aclrtSynchronizeStream(void*) { return kOk; }

// A model's inputs and outputs.
Buffer* aclCreateDataBuffer(void* data, size_t) { return new Buffer{data}; }
int aclDestroyDataBuffer(Buffer* buffer) { return Delete(buffer); }
void* aclGetDataBufferAddr(const Buffer* buffer) { return buffer->data; }
Dataset* aclmdlCreateDataset() { return new Dataset; }
int aclmdlDestroyDataset(Dataset* dataset) { return Delete(dataset); }
Buffer* aclmdlGetDatasetBuffer(const Dataset* dataset, size_t index) { return dataset->at(index); }
int aclmdlAddDatasetBuffer(Dataset* dataset, Buffer* buffer) {
  dataset->push_back(buffer);
  return kOk;
}

// Compiled models. One is no more than its number in the backend.
int aclmdlLoadFromMem(const void* compiled, size_t, uint32_t* model) {
  memcpy(model, compiled, sizeof *model);
  return kOk;
}
int aclmdlUnload(uint32_t) { return kOk; }
Description* aclmdlCreateDesc() { return new Description; }
int aclmdlDestroyDesc(Description* description) { return Delete(description); }
int aclmdlGetDesc(Description* description, uint32_t model) {
  description->model = model;
  return kOk;
}
size_t aclmdlGetNumInputs(Description* of) { return backend.count(of->model, false); }
size_t aclmdlGetNumOutputs(Description* of) { return backend.count(of->model, true); }
size_t aclmdlGetInputSizeByIndex(Description* of, size_t i) { return Describe(of, false, i).bytes; }
size_t aclmdlGetOutputSizeByIndex(Description* of, size_t i) { return Describe(of, true, i).bytes; }
int aclmdlGetOutputDims(Description* of, size_t index, Dims* dims) {
  const Tensor tensor = Describe(of, true, index);
  dims->rank = tensor.rank;
  std::copy_n(tensor.dims, tensor.rank, dims->dims);
  return kOk;
}
int aclmdlExecute(uint32_t model, const Dataset* inputs, Dataset* outputs) {
  if (device < 0) return kNoDeviceOnThread;
  return backend.execute(model, device, Addresses(*inputs).data(), Addresses(*outputs).data());
}
int aclmdlExecuteAsync(uint32_t model, const Dataset* inputs, Dataset* outputs, void*) {
  return aclmdlExecute(model, inputs, outputs);
}

// Single operators, dynamic outputs and cached .om files are not imitated.
#define UNSUPPORTED(name) \
  int name() { return kUnsupported; }
UNSUPPORTED(aclCreateTensorDesc)
UNSUPPORTED(aclDataTypeSize)
UNSUPPORTED(aclDestroyTensorDesc)
UNSUPPORTED(aclGetTensorDescDimV2)
UNSUPPORTED(aclGetTensorDescNumDims)
UNSUPPORTED(aclGetTensorDescSize)
UNSUPPORTED(aclSetTensorConst)
UNSUPPORTED(aclmdlGetDatasetTensorDesc)
UNSUPPORTED(aclmdlLoadFromFile)
UNSUPPORTED(aclopCompileAndExecute)
UNSUPPORTED(aclopCreateAttr)
UNSUPPORTED(aclopDestroyAttr)
UNSUPPORTED(aclopSetAttrBool)
UNSUPPORTED(aclopSetAttrFloat)
UNSUPPORTED(aclopSetAttrInt)
UNSUPPORTED(aclopSetAttrListInt)
UNSUPPORTED(aclopSetAttrString)

}  // extern "C"

// The graph compiler. The wheel was built against Huawei's headers, so each class here must have
// the layout that it has there: a shared_ptr first.
namespace ge {

struct AscendString {
  AscendString(const char* text);
  bool operator<(const AscendString& other) const;
  std::shared_ptr<std::string> text;
};
AscendString::AscendString(const char* text) : text(std::make_shared<std::string>(text)) {}
bool AscendString::operator<(const AscendString& other) const { return *text < *other.text; }

struct Graph {
  explicit Graph(const char* name);
  std::shared_ptr<int> number;
};
Graph::Graph(const char*) : number(std::make_shared<int>(-1)) {}

struct ModelBufferData {
  std::shared_ptr<uint8_t> data;
  uint64_t length;
};

using Options = std::map<AscendString, AscendString>;

static std::string Lines(const Options& options) {
  std::string lines;
  for (const auto& [key, value] : options) lines += *key.text + "=" + *value.text + "\n";
  return lines;
}

uint32_t aclgrphBuildInitialize(Options& options) {
  return backend.start(Lines(options).c_str()) < 0 ? kGraphFailed : kOk;
}

void aclgrphBuildFinalize() {}

uint32_t aclgrphParseONNXFromMem(const char* onnx, size_t bytes, const Options&, Graph& graph) {
  *graph.number = backend.parse(onnx, bytes);
  return *graph.number < 0 ? kGraphFailed : kOk;
}

uint32_t aclgrphBuildModel(const Graph& graph, const Options& options, ModelBufferData& compiled) {
  const auto model = std::make_shared<int>(backend.build(*graph.number, Lines(options).c_str()));
  compiled = {{model, reinterpret_cast<uint8_t*>(model.get())}, sizeof(int)};
  return *model < 0 ? kGraphFailed : kOk;
}

uint32_t aclgrphSaveModel(const char*, const ModelBufferData&) { return kGraphFailed; }

}  // namespace ge

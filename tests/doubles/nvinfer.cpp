// A test double of TensorRT and its ONNX parser, on the real headers of either flavour. stubs.h, which the tests make
// from those headers, ends the process in every method that is not written here.
//
// It runs the function that a model's doc string names: "double: KIND A B INPUTS RANK SIZE... end".
//   affine    y = A * x + B, plus z if there are two inputs
//   picky     the same, but a run with an element of 555 fails
//   nonzero   y = the places of x's elements that are not 0, so its size depends on the data
//   head      affine, from "images" to "output0", which has only the first 1000 values of each row
// It computes through the driver's own calls, on the caller's stream, so it also works on a real GPU.
// An element of 666 is a fatal error, and one of 777 holds the run until the file "release" exists.
#include <NvInfer.h>
#include <NvOnnxParser.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <fstream>
#include <list>
#include <map>
#include <memory>
#include <sstream>
#include <vector>

#include "double.h"
#include "stubs.h"

using namespace nvinfer1;
using std::to_string;

namespace {

ILogger *logger;

std::nullptr_t complain(const std::string &text) {
  return logger->log(ILogger::Severity::kERROR, text.c_str()), nullptr;
}

int device() {
  int id = -1;
  return require(cuCtxGetDevice(&id) == 0, "a context is current"), id;
}

// What a plan is tied to.
std::string platform() {
  std::string name = "RTX";
#ifndef TRT_MAJOR_RTX
  char own[100];
  cuDeviceGetName(own, sizeof own, device()), name = own;
  std::replace(name.begin(), name.end(), ' ', '_');
#endif
  return to_string(getInferLibVersion()) + "/" + name;
}

size_t count(const Dims &dims) {
  size_t product = 1;
  for (int axis = 0; axis < dims.nbDims; axis++) product *= dims.d[axis];
  return product;
}

std::istream &operator>>(std::istream &in, Dims &dims) {
  in >> dims.nbDims;
  for (int axis = 0; in && axis < dims.nbDims; axis++) in >> dims.d[axis];
  return in;
}

std::ostream &operator<<(std::ostream &out, const Dims &dims) {
  out << ' ' << dims.nbDims;
  for (int axis = 0; axis < dims.nbDims; axis++) out << ' ' << dims.d[axis];
  return out;
}

bool is_within(const Dims &dims, const Dims &least, const Dims &most) {
  bool holds = dims.nbDims == least.nbDims;
  for (int axis = 0; holds && axis < dims.nbDims; axis++)
    holds = least.d[axis] <= dims.d[axis] && dims.d[axis] <= most.d[axis];
  return holds;
}

const int CLASSES = 1000;

// Which of x, y and z a tensor is.
std::string role(const std::string &name) { return name == "images" ? "x" : name == "output0" ? "y" : name; }

struct Function {
  std::string kind;
  float a = 0, b = 0;
  int inputs = 0;
  Dims dims{};

  Dims of_y(const Dims &x) const { return kind == "head" ? Dims{2, {x.d[0], CLASSES}} : x; }
  bool read(std::istream &in) { return static_cast<bool>(in >> kind >> a >> b >> inputs >> dims); }
};

// One of TensorRT's public classes, with what stands behind it.
template <class Face, class Behind>
struct Object final : Face {
  Behind behind;
  template <class... Arguments>
  explicit Object(Arguments &&...arguments) : behind(std::forward<Arguments>(arguments)...) {
    this->mImpl = &behind;
  }
};

template <class Behind, class Face>
Behind &behind(const Face &face) {
  return const_cast<Object<Face, Behind> &>(static_cast<const Object<Face, Behind> &>(face)).behind;
}

struct Plan {
  Function function;
  Dims least{}, most{};
  int device = -1;
  std::atomic<int> contexts{0};
};

struct Pinned {
  float *values = nullptr;
  explicit Pinned(size_t bytes) { cuMemHostAlloc(reinterpret_cast<void **>(&values), bytes + 8, 0); }
  Pinned(const Pinned &) = delete;
  ~Pinned() {
    if (values) cuMemFreeHost(values);
  }
};

struct Run {
  const Plan &plan;
  const size_t size;
  Pinned x{size * 4}, z{size * 4}, y{size * 16};
  std::atomic<bool> is_over{false};

  Run(const Plan &plan, size_t size) : plan(plan), size(size) {}
  bool has(float value) const { return std::count(x.values, x.values + size, value); }
  void compute() {
    if (has(666) && double_fault) double_fault(plan.device);
    if (has(777)) note("holding");
    for (int waits = 0; has(777) && access("release", F_OK) != 0; waits++)
      require(waits < 60000, "a held run is released"), usleep(1000);
    const Function &f = plan.function;
    for (size_t at = 0; at < size; at++) y.values[at] = f.a * x.values[at] + f.b + (f.inputs == 2 ? z.values[at] : 0);
    for (int row = 1; f.kind == "head" && row < f.dims.d[0]; row++)
      std::copy_n(y.values + row * size / f.dims.d[0], CLASSES, y.values + row * CLASSES);
  }
};

class Context : public apiv::StubExecutionContext {
 public:
  explicit Context(Plan &plan) : plan_(plan) { plan.contexts++, note("context " + to_string(plan.device)); }
  ~Context() override {
    require(device() == plan_.device, "a context is destroyed on its own device");
    plan_.contexts--, note("context gone");
  }

  bool setInputShape(const char *name, const Dims &dims) noexcept override {
    const Alone alone(is_in_use_);
    require(is_within(dims, plan_.least, plan_.most), "a shape outside the profile never reaches TensorRT");
    return shapes_[role(name)] = dims, true;
  }
  Dims getTensorShape(const char *) const noexcept override {
    return is_late() ? Dims{2, {2, -1}} : plan_.function.of_y(shapes_.at("x"));
  }
  bool setTensorAddress(const char *name, void *address) noexcept override {
    require(reinterpret_cast<uint64_t>(address) % 256 == 0, "an address is aligned to 256 bytes");
    return addresses_[role(name)] = reinterpret_cast<uint64_t>(address), true;
  }
  bool setOutputAllocator(const char *, IOutputAllocator *allocator) noexcept override {
    return allocator_ = allocator, true;
  }

  bool enqueueV3(cudaStream_t stream) noexcept override {
    const Alone alone(is_in_use_);
    require(device() == plan_.device, "a context runs on its own device");
    require(addresses_.at("x") && (is_late() ? allocator_ != nullptr : addresses_.at("y") != 0),
            "every tensor has memory");
    const Dims dims = shapes_.at("x");
    if (plan_.function.inputs == 2 && count(shapes_.at("z")) != count(dims))
      return complain("x and z must have one shape"), false;
    note("run " + to_string(plan_.device) + " " + to_string(reinterpret_cast<uint64_t>(stream)) + " " +
         to_string(dims.d[0]));
    runs_.remove_if([](const Run &run) { return run.is_over.load(); });
    Run &run = runs_.emplace_back(plan_, count(dims));
    if (!run.x.values || !run.z.values || !run.y.values) return complain("Cuda Runtime failed to allocate"), false;
    const bool has_run = compute(run, dims, stream);
    cuLaunchHostFunc(stream, [](void *run) { static_cast<Run *>(run)->is_over = true; }, &run);
    return has_run;
  }

 private:
  struct Alone {
    std::atomic<bool> &flag;
    explicit Alone(std::atomic<bool> &flag) : flag(flag) {
      require(!flag.exchange(true), "one thread at a time uses a context");
    }
    ~Alone() { flag = false; }
  };

  bool is_late() const { return plan_.function.kind == "nonzero"; }

  bool compute(Run &run, const Dims &dims, cudaStream_t stream) {
    cuMemcpyDtoHAsync_v2(run.x.values, addresses_.at("x"), run.size * 4, stream);
    if (plan_.function.inputs == 2) cuMemcpyDtoHAsync_v2(run.z.values, addresses_.at("z"), run.size * 4, stream);
    if (is_late() || plan_.function.kind == "picky") {
      // As in TensorRT, what depends on the data makes this call wait.
      if (cuStreamSynchronize(stream)) return complain("Cuda Runtime failed"), false;
      if (run.has(555)) return complain("the double dislikes 555"), false;
    }
    if (!is_late()) {
      cuLaunchHostFunc(stream, [](void *run) { static_cast<Run *>(run)->compute(); }, &run);
      return cuMemcpyHtoDAsync_v2(addresses_.at("y"), run.y.values, count(plan_.function.of_y(dims)) * 4, stream) == 0;
    }
    std::vector<int64_t> rows, columns;
    for (size_t at = 0; at < run.size; at++) {
      if (run.x.values[at] != 0) rows.push_back(at / dims.d[1]), columns.push_back(at % dims.d[1]);
    }
    std::copy(columns.begin(), columns.end(),
              std::copy(rows.begin(), rows.end(), reinterpret_cast<int64_t *>(run.y.values)));
    void *room = allocator_->reallocateOutputAsync("y", nullptr, std::max<size_t>(rows.size() * 16, 1), 256, stream);
    if (!room) return complain("the output allocator gave nothing"), false;
    allocator_->notifyShape("y", Dims{2, {2, static_cast<int64_t>(rows.size())}});
    return rows.empty() ||
           cuMemcpyHtoDAsync_v2(reinterpret_cast<uint64_t>(room), run.y.values, rows.size() * 16, stream) == 0;
  }

  Plan &plan_;
  std::map<std::string, Dims> shapes_;
  std::map<std::string, uint64_t> addresses_;
  IOutputAllocator *allocator_ = nullptr;
  std::list<Run> runs_;
  std::atomic<bool> is_in_use_{false};
};

struct Engine : apiv::StubCudaEngine {
  Plan plan;
  int &engines;

  explicit Engine(int &engines) : engines(engines) { engines++; }
  ~Engine() override { require(plan.contexts == 0, "contexts go before their engine"), engines--; }
  bool is_late(const char *name) const { return *name == 'y' && plan.function.kind == "nonzero"; }

  // The output comes first, so that a position among all tensors is never one among the inputs.
  int32_t getNbIOTensors() const noexcept override { return plan.function.inputs + 1; }
  const char *getIOTensorName(int32_t index) const noexcept override {
    return plan.function.kind == "head" ? std::array{"output0", "images"}.at(index)
                                        : std::array{"y", "x", "z"}.at(index);
  }
  TensorIOMode getTensorIOMode(const char *name) const noexcept override {
    return role(name) == "y" ? TensorIOMode::kOUTPUT : TensorIOMode::kINPUT;
  }
  DataType getTensorDataType(const char *name) const noexcept override {
    return is_late(name) ? DataType::kINT64 : DataType::kFLOAT;
  }
  Dims getTensorShape(const char *name) const noexcept override {
    const Function &f = plan.function;
    return is_late(name) ? Dims{2, {2, -1}} : role(name) == "y" ? f.of_y(f.dims) : f.dims;
  }
  TensorLocation getTensorLocation(const char *) const noexcept override { return TensorLocation::kDEVICE; }
  TensorFormat getTensorFormat(const char *) const noexcept override { return TensorFormat::kLINEAR; }
  int32_t getNbOptimizationProfiles() const noexcept override { return 1; }
  Dims getProfileShape(const char *, int32_t, OptProfileSelector which) const noexcept override {
    return which == OptProfileSelector::kMIN ? plan.least : plan.most;
  }
  IExecutionContext *createExecutionContext(ExecutionContextAllocationStrategy) noexcept override {
    require(device() == plan.device, "a context is made on its engine's device");
    return new Object<IExecutionContext, Context>(plan);
  }
};

struct Runtime : apiv::StubRuntime {
  int engines = 0;

  ~Runtime() override { require(engines == 0, "engines go before their runtime"); }
  ICudaEngine *deserializeCudaEngine(const void *bytes, size_t size) noexcept override {
    std::istringstream in(std::string(static_cast<const char *>(bytes), size));
    auto engine = std::make_unique<Object<ICudaEngine, Engine>>(engines);
    Plan &plan = engine->behind.plan;
    std::string built_for, end;
    if (!(in >> built_for && plan.function.read(in) && in >> plan.least >> plan.most >> end))
      return complain("the plan is corrupt");
    if (built_for != platform()) return complain("the plan is for " + built_for + ", not " + platform());
    plan.device = device(), note("load " + to_string(plan.device));
    return engine.release();
  }
};

struct Network : apiv::StubNetworkDefinition {
  std::string function;
};

struct Profile : apiv::StubOptimizationProfile {
  std::map<OptProfileSelector, Dims> dims;
  bool setDimensions(const char *, OptProfileSelector which, const Dims &given) noexcept override {
    return dims[which] = given, true;
  }
};

struct Config : apiv::StubBuilderConfig {
  const Profile *profile = nullptr;
  IProgressMonitor *monitor = nullptr;

  int32_t addOptimizationProfile(const IOptimizationProfile *given) noexcept override {
    return profile = &behind<Profile>(*given), 0;
  }
  void setProgressMonitor(IProgressMonitor *given) noexcept override { monitor = given; }
  void setMemoryPoolLimit(MemoryPoolType, size_t bytes) noexcept override { note("workspace " + to_string(bytes)); }
};

struct Bytes : apiv::StubHostMemory {
  std::string text;
  explicit Bytes(std::string text) : text(std::move(text)) {}
  void *data() const noexcept override { return const_cast<char *>(text.data()); }
  size_t size() const noexcept override { return text.size(); }
};

struct Builder : apiv::StubBuilder {
  Object<IOptimizationProfile, Profile> profile;

  INetworkDefinition *createNetworkV2(NetworkDefinitionCreationFlags) noexcept override {
    return new Object<INetworkDefinition, Network>;
  }
  IBuilderConfig *createBuilderConfig() noexcept override { return new Object<IBuilderConfig, Config>; }
  IOptimizationProfile *createOptimizationProfile() noexcept override { return &profile; }
  IHostMemory *buildSerializedNetwork(INetworkDefinition &network, IBuilderConfig &given) noexcept override {
    const Config &config = behind<Config>(given);
    const std::string &text = behind<Network>(network).function;
    std::istringstream in(text);
    Function function;
    require(function.read(in), "the doc string is whole");
    note("build");
    for (int step = 0; access("slow_build", F_OK) == 0 && step < 6000; step++) {
      if (!config.monitor->stepComplete("Doubling", step)) return complain("the build was interrupted");
      usleep(10000);
    }
    std::ostringstream out;
    out << platform() << text;
    for (auto which : {OptProfileSelector::kMIN, OptProfileSelector::kMAX})
      out << (config.profile ? config.profile->dims.at(which) : function.dims);
    return new Object<IHostMemory, Bytes>(out.str() + " end");
  }
};

struct Parser : nvonnxparser::StubParser {
  Network &network;

  explicit Parser(Network &network) : network(network) {}
  int getNbErrors() const noexcept override { return 0; }
  bool parseFromFile(const char *file, int) noexcept override {
    const std::string bytes(std::istreambuf_iterator<char>(std::ifstream(file).rdbuf()), {});
    const size_t start = bytes.find("double:");
    if (start == std::string::npos) return complain("the double does not know this model"), false;
    return network.function = bytes.substr(start + 7, bytes.find(" end", start) - start - 7), true;
  }
};

void start(void *given, int32_t version) {
  require(version == NV_TENSORRT_VERSION, "the caller was built with these headers");
  require(getInferLibVersion() / 10000 == NV_TENSORRT_MAJOR, "the version is checked before any other call");
  logger = static_cast<ILogger *>(given);
}

}  // namespace

extern "C" {

int32_t getInferLibVersion() noexcept { return setting("DOUBLE_TENSORRT", NV_TENSORRT_VERSION); }

void *createInferRuntime_INTERNAL(void *logger, int32_t version) noexcept {
  return start(logger, version), device(), static_cast<IRuntime *>(new Object<IRuntime, Runtime>);
}

void *createInferBuilder_INTERNAL(void *logger, int32_t version) noexcept {
  return start(logger, version), static_cast<IBuilder *>(new Object<IBuilder, Builder>);
}

void *createNvOnnxParser_INTERNAL(void *network, void *, int) noexcept {
  return static_cast<nvonnxparser::IParser *>(new Parser(behind<Network>(*static_cast<INetworkDefinition *>(network))));
}
}

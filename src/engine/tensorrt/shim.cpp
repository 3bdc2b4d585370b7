// Makes the calls into TensorRT. Its flavours' virtual tables differ, so build.rs compiles this once for each. FLAVOUR
// names the flavour, and NVIDIA's namespaces are renamed so that the linker does not mix their inline functions.
#include <NvInfer.h>
#include <NvOnnxParser.h>

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "oarlock/src/engine/tensorrt/bridge.rs.h"

namespace oarlock::tensorrt {
namespace {

namespace nv = nvinfer1;

// Captures what TensorRT logs while it lives. TensorRT has one logger for the process, so lines are routed by thread.
class LogCapture {
 public:
  // With `has_workers`, it also captures the threads that have no capture of their own, as a build's workers do.
  explicit LogCapture(bool has_workers = false) : has_workers_(has_workers) {
    const std::lock_guard held(logger().lock);
    logger().listeners.push_back(this);
  }
  LogCapture(const LogCapture &) = delete;
  ~LogCapture() {
    const std::lock_guard held(logger().lock);
    auto &all = logger().listeners;
    all.erase(std::find(all.begin(), all.end(), this));
  }

  struct Logger final : nv::ILogger {
    std::mutex lock;
    std::vector<LogCapture *> listeners;

    void log(Severity severity, const char *text) noexcept override try {
      if (severity > Severity::kWARNING) return;
      const std::lock_guard held(lock);
      const auto is_here = [](const LogCapture *capture) { return capture->thread_ == std::this_thread::get_id(); };
      const bool is_captured_here = std::any_of(listeners.begin(), listeners.end(), is_here);
      for (LogCapture *capture : listeners) {
        const bool is_wanted = is_captured_here ? is_here(capture) : capture->has_workers_;
        if (is_wanted) capture->add(severity < Severity::kWARNING, text);
      }
    } catch (...) {
    }
  };

  // Returns the process's logger. It is never destroyed, since TensorRT may log from its own static destructors.
  static Logger &logger() {
    static Logger *const one = new Logger;
    return *one;
  }

  std::string errors() const { return read(errors_); }
  std::string warnings() const { return read(warnings_); }

  // Returns `result` if it shows success, and otherwise throws what TensorRT logged.
  template <class Result>
  Result require(Result result, const char *call) const {
    if (result) return result;
    const std::string reason = errors().empty() ? warnings() : errors();
    throw std::runtime_error(reason.empty() ? std::string(call) + " failed, and gave no reason" : reason);
  }

  // Calls a factory. A logged error counts as failure, since with a bad driver the pointer is not null but unusable.
  template <class Object>
  std::unique_ptr<Object> create(uintptr_t entry, const char *call) const {
    void *made =
        reinterpret_cast<void *(*)(void *, int32_t)>(entry)(static_cast<nv::ILogger *>(&logger()), NV_TENSORRT_VERSION);
    return std::unique_ptr<Object>(static_cast<Object *>(require(errors().empty() ? made : nullptr, call)));
  }

 private:
  void add(bool is_error, const std::string &line) {
    constexpr size_t kMostBytes = 4000;
    std::string &all = is_error ? errors_ : warnings_;
    if (all.size() < kMostBytes && all.find(line) == std::string::npos) all += (all.empty() ? "" : "\n") + line;
  }
  static std::string read(const std::string &text) {
    const std::lock_guard held(logger().lock);
    return text;
  }

  const std::thread::id thread_ = std::this_thread::get_id();
  const bool has_workers_;
  std::string errors_, warnings_;
};

template <class Sizes>
nv::Dims dims_of(const Sizes &sizes) {
  if (sizes.size() > nv::Dims::MAX_DIMS) throw std::runtime_error("TensorRT takes at most 8 dimensions");
  nv::Dims dims{static_cast<int32_t>(sizes.size()), {}};
  std::copy(sizes.begin(), sizes.end(), dims.d);
  return dims;
}

rust::Slice<const int64_t> sizes_of(const nv::Dims &dims) {
  return {dims.d, static_cast<size_t>(std::clamp(dims.nbDims, 0, +nv::Dims::MAX_DIMS))};
}

rust::Vec<int64_t> owned(const nv::Dims &dims) {
  rust::Vec<int64_t> sizes;
  for (int64_t size : sizes_of(dims)) sizes.push_back(size);
  return sizes;
}

void register_plugins(const Entries &entries) {
  using Init = bool (*)(void *, const char *);
  if (entries.init_plugins)
    reinterpret_cast<Init>(entries.init_plugins)(static_cast<nv::ILogger *>(&LogCapture::logger()), "");
}

struct Monitor final : nv::IProgressMonitor {
  const Build &build;

  explicit Monitor(const Build &build) : build(build) {}
  void phaseStart(const char *, const char *, int32_t) noexcept override {}
  void phaseFinish(const char *) noexcept override {}
  bool stepComplete(const char *phase, int32_t step) noexcept override {
    return build.report_progress(rust::String::lossy(phase ? phase : ""), step);
  }
};

// Allocates one output whose shape is known only as it is computed.
struct LateOutput final : nv::IOutputAllocator {
  size_t index = 0;
  Outputs *outputs = nullptr;

  void *reallocateOutputAsync(const char *, void *, uint64_t size, uint64_t, cudaStream_t) noexcept override {
    return reinterpret_cast<void *>(outputs->allocate(index, size));
  }
  void notifyShape(const char *, const nv::Dims &dims) noexcept override { outputs->set_shape(index, sizes_of(dims)); }
};

class RealContext final : public Context {
 public:
  explicit RealContext(nv::ICudaEngine &engine) {
    for (int32_t index = 0; index < engine.getNbIOTensors(); index++) {
      const char *name = engine.getIOTensorName(index);
      (engine.getTensorIOMode(name) == nv::TensorIOMode::kINPUT ? inputs_ : outputs_).push_back(name);
    }
    late_ = std::make_unique<LateOutput[]>(outputs_.size());
    const LogCapture capture;
    context_.reset(capture.require(engine.createExecutionContext(), "createExecutionContext"));
  }

  void bind_input(size_t input, rust::Slice<const size_t> shape, uint64_t address) override {
    const LogCapture capture;
    const char *name = inputs_.at(input).c_str();
    capture.require(context_->setInputShape(name, dims_of(shape)), "setInputShape");
    capture.require(context_->setTensorAddress(name, reinterpret_cast<void *>(address)), "setTensorAddress");
  }

  void enqueue(size_t stream, Outputs &outputs) override {
    const LogCapture capture;
    for (size_t index = 0; index < outputs_.size(); index++) {
      const char *name = outputs_[index].c_str();
      const nv::Dims dims = context_->getTensorShape(name);
      capture.require(dims.nbDims >= 0, "getTensorShape");
      const auto sizes = sizes_of(dims);
      const bool is_late = std::any_of(sizes.begin(), sizes.end(), [](int64_t size) { return size < 0; });
      late_[index].index = index, late_[index].outputs = &outputs;
      const uint64_t address =
          is_late ? 0 : capture.require(outputs.allocate_for_shape(index, sizes), "allocating an output");
      capture.require(context_->setOutputAllocator(name, is_late ? &late_[index] : nullptr), "setOutputAllocator");
      capture.require(context_->setTensorAddress(name, reinterpret_cast<void *>(address)), "setTensorAddress");
    }
    capture.require(context_->enqueueV3(reinterpret_cast<cudaStream_t>(stream)), "enqueueV3");
  }

 private:
  std::vector<std::string> inputs_, outputs_;
  std::unique_ptr<LateOutput[]> late_;
  std::unique_ptr<nv::IExecutionContext> context_;
};

class RealPlan final : public Plan {
 public:
  RealPlan(const Entries &entries, rust::Slice<const uint8_t> plan) {
    const LogCapture capture;
    runtime_ = capture.create<nv::IRuntime>(entries.create_runtime, "createInferRuntime");
    register_plugins(entries);
    engine_.reset(capture.require(runtime_->deserializeCudaEngine(plan.data(), plan.size()), "deserializeCudaEngine"));
    warnings_ = capture.warnings();
  }

  rust::Vec<Port> ports() const override {
    rust::Vec<Port> ports;
    for (int32_t index = 0; index < engine_->getNbIOTensors(); index++) {
      const char *name = engine_->getIOTensorName(index);
      Port port{};
      port.name = rust::String::lossy(name);
      port.is_input = engine_->getTensorIOMode(name) == nv::TensorIOMode::kINPUT;
      port.data_type = static_cast<int32_t>(engine_->getTensorDataType(name));
      port.dims = owned(engine_->getTensorShape(name));
      port.is_on_device = engine_->getTensorLocation(name) == nv::TensorLocation::kDEVICE;
      port.is_linear = engine_->getTensorFormat(name) == nv::TensorFormat::kLINEAR;
      if (port.is_input && port.is_on_device) {
        port.least = owned(engine_->getProfileShape(name, 0, nv::OptProfileSelector::kMIN));
        port.most = owned(engine_->getProfileShape(name, 0, nv::OptProfileSelector::kMAX));
      }
      ports.push_back(std::move(port));
    }
    return ports;
  }

  int32_t profile_count() const override { return engine_->getNbOptimizationProfiles(); }
  rust::String warnings() const override { return rust::String::lossy(warnings_); }
  std::unique_ptr<Context> context() const override { return std::make_unique<RealContext>(*engine_); }

 private:
  std::unique_ptr<nv::IRuntime> runtime_;
  std::unique_ptr<nv::ICudaEngine> engine_;
  std::string warnings_;
};

void parse(nvonnxparser::IParser &parser, const std::string &file, const LogCapture &capture) {
  if (parser.parseFromFile(file.c_str(), static_cast<int>(nv::ILogger::Severity::kWARNING))) return;
  // The parser's own errors are used, since the log buries them in many lines of context.
  std::string reasons;
  for (int index = 0; index < std::min(parser.getNbErrors(), 5); index++) {
    const auto &error = *parser.getError(index);
    const std::string node = error.nodeName() ? error.nodeName() : "",
                      op = error.nodeOperator() ? error.nodeOperator() : "";
    reasons += (index ? "\n" : "") + (op.empty() ? "" : op + " node \"" + node + "\": ") + error.desc();
  }
  capture.require(!reasons.empty(), "parseFromFile");
  throw std::runtime_error(reasons);
}

class RealFlavour final : public Flavour {
 public:
  int32_t header_version() const override { return NV_TENSORRT_VERSION; }

  void build(const Entries &entries, const BuildOptions &options, const Build &build) const override {
    const LogCapture capture(true);
    Monitor monitor(build);
    const auto builder = capture.create<nv::IBuilder>(entries.create_builder, "createInferBuilder");
    register_plugins(entries);
    // A strongly typed network keeps the graph's own precision. From TensorRT 11 on, every network is strongly typed.
    const auto typed = 1U << static_cast<uint32_t>(nv::NetworkDefinitionCreationFlag::kSTRONGLY_TYPED);
    const std::unique_ptr<nv::INetworkDefinition> network(
        capture.require(builder->createNetworkV2(typed), "createNetworkV2"));
    const auto create_parser = reinterpret_cast<void *(*)(void *, void *, int)>(entries.create_parser);
    void *made =
        create_parser(network.get(), static_cast<nv::ILogger *>(&LogCapture::logger()), NV_ONNX_PARSER_VERSION);
    const std::unique_ptr<nvonnxparser::IParser> parser(
        static_cast<nvonnxparser::IParser *>(capture.require(made, "createParser")));
    parse(*parser, std::string(options.onnx_file.begin(), options.onnx_file.end()), capture);

    const std::unique_ptr<nv::IBuilderConfig> config(
        capture.require(builder->createBuilderConfig(), "createBuilderConfig"));
    config->setProgressMonitor(&monitor);
    if (options.workspace) config->setMemoryPoolLimit(nv::MemoryPoolType::kWORKSPACE, options.workspace);
#ifdef TRT_MAJOR_RTX
    // TensorRT-RTX's plans run on every GPU that it supports, except Turing, which must be asked for.
    if (options.is_for_turing) {
      capture.require(
          config->setNbComputeCapabilities(1) && config->setComputeCapability(nv::ComputeCapability::kSM75, 0),
          "setComputeCapability");
    }
#endif
    if (!options.profile.empty()) {
      nv::IOptimizationProfile *profile =
          capture.require(builder->createOptimizationProfile(), "createOptimizationProfile");
      for (const auto &range : options.profile) {
        const std::string name(range.name);
        using Which = nv::OptProfileSelector;
        capture.require(profile->setDimensions(name.c_str(), Which::kMIN, dims_of(range.least)) &&
                            profile->setDimensions(name.c_str(), Which::kOPT, dims_of(range.usual)) &&
                            profile->setDimensions(name.c_str(), Which::kMAX, dims_of(range.most)),
                        "setDimensions");
      }
      capture.require(config->addOptimizationProfile(profile) >= 0, "addOptimizationProfile");
    }
    const std::unique_ptr<nv::IHostMemory> plan(
        capture.require(builder->buildSerializedNetwork(*network, *config), "buildSerializedNetwork"));
    build.finished({static_cast<const uint8_t *>(plan->data()), plan->size()}, rust::String::lossy(capture.warnings()));
  }

  std::unique_ptr<Plan> load(const Entries &entries, rust::Slice<const uint8_t> plan) const override {
    return std::make_unique<RealPlan>(entries, plan);
  }
};

}  // namespace

const Flavour &FLAVOUR() {
  static const RealFlavour flavour;
  return flavour;
}

}  // namespace oarlock::tensorrt

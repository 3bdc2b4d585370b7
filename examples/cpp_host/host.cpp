// Eight threads price a house without pause, until they have all had answers from a reloaded model.
//
//   host conf/proj.conf                        and then, from another shell:
//   touch conf/uci_housing/fluid_time_file     after replacing model.onnx, to see the price change
#include <array>
#include <atomic>
#include <cstdio>
#include <oarlock.hpp>
#include <set>

namespace {

const std::array<float, 13> house = {0.0137f,  -0.1136f, 0.2553f, -0.0692f, 0.0582f, -0.0727f, -0.1583f,
                                     -0.0584f, 0.6283f,  0.4919f, 0.1856f,  0.0795f, -0.0332f};

float price(const oarlock::Runtime &runtime) {
  const auto response = runtime.infer(oarlock::Request().input("x", {1, 13}, house).timeout(std::chrono::seconds(30)));
  return response.values<float>("price")[0];
}

void serve(const std::string &flag_file) {
  std::atomic<bool> reloaded{false};  // Before the runtime, so that it outlives the callbacks.
  oarlock::Options options;
  options.log = [](oarlock_log_level level, const char *line) {
    if (level == OARLOCK_LOG_ERROR) std::fprintf(stderr, "error: %s\n", line);
  };
  options.on_reload = [&](const oarlock_reload &reload) {
    if (reload.error) return;
    std::printf("%s is at generation %d\n", reload.model, static_cast<int>(reload.generation));
    reloaded = true;
  };
  const oarlock::Runtime runtime({"--flagfile=" + flag_file}, options);

  const auto give_up = std::chrono::steady_clock::now() + std::chrono::minutes(5);
  std::vector<std::future<std::set<float>>> threads;
  for (int count = 0; count < 8; count++) {
    threads.push_back(std::async(std::launch::async, [&] {
      std::set<float> seen;
      while (!reloaded && std::chrono::steady_clock::now() < give_up) seen.insert(price(runtime));
      seen.insert(price(runtime));
      return seen;
    }));
  }
  std::printf("price: %.4f; waiting for a reload\n", price(runtime));
  std::fflush(stdout);

  std::set<float> seen;
  for (auto &thread : threads) seen.merge(thread.get());
  for (float each : seen) std::printf("seen: %.4f\n", each);
  std::printf("price: %.4f\n", price(runtime));
}

}  // namespace

int main(int argc, char **argv) {
  try {
    serve(argc > 1 ? argv[1] : "conf/proj.conf");
  } catch (const oarlock::Error &error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}

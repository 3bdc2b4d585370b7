// What the library leaves alone in its host, and how it takes the host's forks and exits.
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <optional>

#include "harness.hpp"

using oarlock::check;

namespace {

std::string process_settings() {
  std::string settings = std::filesystem::current_path();
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  for (int signal = 1; signal < 32; signal++) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    settings += " " + std::to_string(reinterpret_cast<uintptr_t>(action.sa_handler) + sigismember(&blocked, signal));
  }
  for (char **variable = environ; *variable; variable++) settings += *variable;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return settings + std::to_string(files.rlim_cur);
}

int in_a_child(std::function<void()> work) {
  const pid_t child = fork();
  if (child == 0) alarm(60), work(), _exit(0);
  int status = -1;
  return waitpid(child, &status, 0), status;
}

// Never freed, so that the threads may use them to the last.
Runtime *busy;
const std::vector<float> *input;

// Keeps the engine running, on the runtime's threads and on the host's, and reloading, until the process ends.
void keep_busy(const Flags &flags) {
  busy = new Runtime(flags), input = new std::vector<float>{3};
  static std::atomic<int> answers;
  const auto repeat = [](auto work) {
    std::thread([work] {
      for (int round = 0; round < 1000000; round++) try {
          work();
        } catch (const oarlock::Error &error) {
          CHECK(has(error.what(), "the process is exiting") || has(error.what(), "the runtime is closed"));
          std::this_thread::sleep_for(1ms);
        }
    }).detach();
  };
  const auto request = [] { return Request().input("x", {1}, *input); };
  repeat([=] { CHECK(floats(busy->infer(request())) == *input), answers++; });
  repeat([=] { CHECK(floats(busy->infer_async(request()).get()) == *input), answers++; });
  repeat([] { busy->reload(); });
  wait_until([] { return answers > 10; });
}

// Gives the other threads time to meet whatever `exit` has destroyed before it.
void linger() { std::this_thread::sleep_for(100ms); }

void close_busy() {
  busy->close();
  FAILS(OARLOCK_UNAVAILABLE, "closed", busy->infer(Request().timeout(1s)));
  std::puts("closed");
}

}  // namespace

SCENARIO(the_process_is_left_alone) {
  CHECK(threads() == 1);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files), files.rlim_cur = 512, setrlimit(RLIMIT_NOFILE, &files);
  const std::string before = process_settings();
  oarlock::Options options;
  options.listen = true;
  const Runtime runtime(flags + "--host=127.0.0.1" + "--port=0" + "--cpu_math_thread_num=2", options);
  runtime.reload();
  FAILS(OARLOCK_INVALID_INPUT, "lacks", runtime.infer(Request()));
  CHECK(ask(runtime, 1) == 2 && process_settings() == before);

  // If one of the runtime's threads took this, it would end the process.
  sigset_t terminate;
  sigemptyset(&terminate), sigaddset(&terminate, SIGTERM), pthread_sigmask(SIG_BLOCK, &terminate, nullptr);
  kill(getpid(), SIGTERM);
  linger();
  CHECK(sigwaitinfo(&terminate, nullptr) == SIGTERM);
}

// The converter is a child process, whose status such a host never lets anyone see.
SCENARIO(children_are_ignored) {
  signal(SIGCHLD, SIG_IGN);
  const std::vector<float> house(13);
  std::printf("%.3f\n", floats(Runtime(flags).infer(row(house)), "price")[0]);
}

SCENARIO(forking) {
  const std::vector<float> x(1000);
  {
    const Runtime runtime(flags);
    auto response = std::make_optional(runtime.infer(row(x)));
    const oarlock::Cancel cancel;
    CHECK(0 == in_a_child([&] {
            FAILS(OARLOCK_FORKED, "after the fork", runtime.infer(row(x)));
            FAILS(OARLOCK_FORKED, "after the fork", lend(runtime, row(x)));
            FAILS(OARLOCK_FORKED, "after the fork", runtime.reload());
            FAILS(OARLOCK_FORKED, "after the fork", runtime.status());
            FAILS(OARLOCK_FORKED, "after the fork", runtime.close());
            FAILS(OARLOCK_FORKED, "after the fork", cancel.trigger());
            FAILS(OARLOCK_FORKED, "after the fork", Runtime{flags});
            CHECK(floats(*response)[999] == 1);
            response.reset();
            runtime.~Runtime();
            std::exit(0);
          }));
    CHECK(ask(runtime, 1) == 2);
  }
  CHECK(0 == in_a_child([&] { CHECK(ask(Runtime(flags), 1) == 2); }));
}

SCENARIO(never_closing) {
  std::atexit(linger);
  keep_busy(flags);
}

// Handlers run newest first, so this one runs after the engine's destructors.
SCENARIO(closing_from_an_early_exit_handler) {
  std::atexit([] { linger(), close_busy(); });
  keep_busy(flags);
}

SCENARIO(closing_from_a_late_exit_handler) {
  keep_busy(flags);
  FAILS(OARLOCK_INVALID_INPUT, "lacks", busy->infer(Request().timeout(1s)));
  std::atexit(close_busy);
}

SCENARIO(exiting_from_a_callback) {
  std::atexit(close_busy);
  keep_busy(flags);
  busy->infer_async(Request(), [](Response, const oarlock::Error *) { std::exit(0); });
  wait_until([] { return false; });
}

// Unsound in C, but common: the handler interrupts the very call that a close would wait for.
SCENARIO(exiting_from_a_signal_handler) {
  static Gate *gate = new Gate;
  busy = new Runtime(flags, gate->options());
  std::atexit(close_busy);
  signal(SIGINT, [](int) { std::exit(0); });
  std::thread([caller = pthread_self()] {
    wait_until([] { return gate->runs == 1; }), linger(), pthread_kill(caller, SIGINT);
  }).detach();
  ask(*busy, 1);
  CHECK(false);
}

SCENARIO(forking_under_load) {
  keep_busy(flags);
  for (int count = 0; count < 50; count++) {
    CHECK(0 == in_a_child([] {
            FAILS(OARLOCK_FORKED, "after the fork", busy->infer(Request().input("x", {1}, *input)));
            delete busy;
          }));
  }
}

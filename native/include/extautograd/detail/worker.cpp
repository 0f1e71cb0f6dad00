// The process in which differentiate_c runs a routine, so that no fault of the C can reach Python.
// compiled/worker.py starts it and sends it requests, over a socket that comes as standard input.
//
// A routine is promised to be sound only at the user's input. So any other point, a probe, runs in
// a fork of this process, with a time limit. Whatever happens there, only that point is lost.
#include <dlfcn.h>
#include <errno.h>
#include <extautograd/detail/routine.h>
#include <extautograd/detail/tape_stdlib.h>
#include <extautograd/detail/tape_sweeps.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <limits>

namespace extautograd {
namespace {

// These are as in worker.py.
enum Mode { kPlain, kRepeated, kTaped, kProbe };
constexpr int kRefused = 78;  // The exit status after a refusal.
// A request is this, then each integer argument's length and entries, then x, dx and grad_y.
struct Request {
  int64_t mode, rows, n, m, has_dx, has_grad_y, limit_mb;
};
// The reply has a row of doubles for each row of x: these, then y, then dy and grad_x if asked for.
enum Column { kHasNewBranch, kHasTie, kEpsilon, kY };

// Local arrays of Numbers are up to six times as large, and would overflow the usual 8 MB.
constexpr size_t kStackBytes = 64 << 20;
constexpr long long kKeptTapeBytes = 64 << 20;

Routine routine;
void *plain_routine;
int python, real_stdout, real_stderr, nowhere;  // File descriptors.
double slowest_plain, slowest_taped;            // In seconds, of one row.

// The cause goes on from the routine's name. It and the advice are the last two lines on stderr.
template <class... T>
[[noreturn]] void refuse(const char *advice, const char *cause, T... values) {
  dprintf(real_stderr, "\n"), dprintf(real_stderr, cause, values...);
  dprintf(real_stderr, "\n%s", advice);
  _exit(kRefused);
}

// `move` is read or write. If Python has gone, so does this process.
template <class Move>
void transfer(Move move, void *data, size_t bytes) {
  for (char *at = static_cast<char *>(data), *end = at + bytes; at < end;) {
    const ssize_t count = move(python, at, end - at);
    if (count <= 0) _exit(0);
    at += count;
  }
}

template <class T>
std::vector<T> receive(size_t count) {
  std::vector<T> items(count);
  transfer(read, items.data(), count * sizeof(T));
  return items;
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Ends the process after this much processor time, which a busy machine does not use up. A routine
// that waits uses none, so the clock has a wider limit too. Zero lifts both.
void limit_time(double seconds) {
  itimerval limit = {};
  limit.it_value.tv_sec = seconds, limit.it_value.tv_usec = 1e6 * (seconds - floor(seconds));
  setitimer(ITIMER_PROF, &limit, nullptr);
  alarm(ceil(20 * seconds));
}

void print_to(int output, int errors) { fflush(nullptr), dup2(output, 1), dup2(errors, 2); }

// One request, with its arrays.
class Job {
 public:
  explicit Job(Request request)
      : request_(request),
        rows_(request.rows),
        n_(request.n),
        m_(request.m),
        width_(kY + m_ + m_ * request.has_dx + n_ * request.has_grad_y) {
    for (const char *kind = routine.kinds; *kind; kind++) {
      integers_.push_back(receive<int>(receive<int>(1)[0]));
    }
    x_ = receive<double>(rows_ * n_);
    dx_ = receive<double>(rows_ * n_ * request.has_dx);
    grad_y_ = receive<double>(rows_ * m_ * request.has_grad_y);
  }

  void answer() {
    std::vector<double> reply(rows_ * width_);
    if (request_.mode != kPlain) print_to(nowhere, nowhere);  // It has all been printed once.
    if (request_.mode == kPlain || request_.mode == kRepeated) run_plain(reply.data());
    if (request_.mode == kTaped) run_taped(reply.data());
    if (request_.mode == kProbe) run_probes(reply.data());
    print_to(real_stdout, real_stderr);
    transfer(write, reply.data(), reply.size() * sizeof(double));
  }

 private:
  // Each row gets fresh copies, since a routine may write to an `int *`.
  template <class Call>
  void with_integers(Call call) const {
    auto copies = integers_;
    std::vector<int *> addresses;
    for (auto &copy : copies) addresses.push_back(copy.data());
    call(addresses.data());
  }

  void run_plain(double *reply) const {
    // The routine gets copies with room to spare, so that a wrong size shows.
    constexpr int kSpare = 1024;
    constexpr double kUntouched = -0x1.23456789abcdep-987;
    const double past_x = nan("0x5ca1ab1e");  // Arithmetic passes on the bits of a NaN.
    std::vector<double> x(n_ + kSpare, past_x), y(m_ + n_ + kSpare, kUntouched);
    for (int64_t row = 0; row < rows_; row++, reply += width_) {
      std::copy_n(x_.data() + row * n_, n_, x.data());
      std::fill_n(y.data(), m_, 0);
      const double start = now();
      with_integers([&](int **at) { routine.plain(plain_routine, n_, x.data(), y.data(), at); });
      slowest_plain = fmax(slowest_plain, now() - start);
      for (int i = 0; i < m_; i++) {
        const double size = fabs(reply[kY + i] = y[i]);
        if (!memcmp(&size, &past_x, sizeof size)) {
          refuse("Give it more inputs.", "reads past the end of x, which has %d.", int(n_));
        }
      }
    }
    if (std::any_of(y.begin() + m_, y.end(), [](double entry) { return entry != kUntouched; })) {
      refuse("Raise outputs=.", "writes past the end of y, which has %d.", int(m_));
    }
  }

  void run_taped(double *reply) const {
    // Generous, for a loop that ends in the plain build and not here, as with a long double.
    if (slowest_plain) limit_time(10 + 1e4 * slowest_plain * rows_);
    slowest_taped = 0;
    for (int64_t row = 0; row < rows_; row++) {
      const double start = now();
      tape_row(row, reply + row * width_);
      slowest_taped = fmax(slowest_taped, now() - start);
    }
    limit_time(0);
    Recording::release_above(kKeptTapeBytes);
  }

  // A fork goes through the rows until one ends it. That row is NaN, and another fork goes on.
  void run_probes(double *reply) const {
    const size_t count = rows_ * width_, bytes = (count + 1) * sizeof(double);
    void *shared = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED) refuse("Pass fewer rows.", "cannot be checked: %s.", strerror(errno));
    double *results = static_cast<double *>(shared);
    volatile int64_t &row = *reinterpret_cast<int64_t *>(results + count);
    while (row < rows_) {
      const pid_t child = fork();
      if (child < 0) refuse("Try again.", "cannot be checked: %s.", strerror(errno));
      if (child == 0) {
        real_stderr = nowhere, close(python);
        for (; row < rows_; row = row + 1) {
          limit_time(0.05 + 10 * slowest_taped);
          tape_row(row, results + row * width_);
        }
        _exit(0);
      }
      waitpid(child, nullptr, 0);
      if (row < rows_) std::fill_n(results + row * width_, width_, NAN), row = row + 1;
    }
    std::copy_n(results, count, reply);
    munmap(shared, bytes);
  }

  void tape_row(int64_t row, double *reply) const {
    const auto f = [&](Number *x, Number *y) {
      with_integers([&](int **at) { routine.taped(n_, x, y, at); });
    };
    double *y = reply + kY, *dy = y + m_, *grad_x = dy + m_ * request_.has_dx;
    const long long limit = (request_.limit_mb << 20) / Recording::kBytesPerEntry;
    const Recording run(f, n_, m_, x_.data() + row * n_, y, limit);
    if (!run.fits()) {
      refuse(
          "Raise EXTAUTOGRAD_TAPE_MB, or have the routine do fewer steps and call it repeatedly.",
          "has a tape that needs %lld MB, and the limit is %lld MB.",
          tape.size * Recording::kBytesPerEntry >> 20,
          tape.limit * Recording::kBytesPerEntry >> 20);
    }
    if ((request_.has_dx && !run.sweep_forwards(dx_.data() + row * n_, dy)) ||
        (request_.has_grad_y && !run.sweep_backwards(grad_y_.data() + row * m_, grad_x))) {
      refuse(
          "Compute every double afresh in each call, write sizes as sizeof(double), and cast each "
          "constant for a variadic function: `(double)2.0`.",
          "uses a double that is not on its tape: %s",
          "one that a static variable kept from an earlier call, or that was never set or only "
          "partly copied.");
    }
    reply[kHasNewBranch] = tape.has_new_branch, reply[kHasTie] = tape.has_tie;
    reply[kEpsilon] = tape.has_float ? std::numeric_limits<float>::epsilon()
                                     : std::numeric_limits<double>::epsilon();
  }

  Request request_;
  int64_t rows_, n_, m_, width_;
  std::vector<std::vector<int>> integers_;
  std::vector<double> x_, dx_, grad_y_;
};

void *load(const char *path) {
  // Lazily, since a function that is never called may need one that is missing.
  if (void *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL)) return library;
  refuse("Name its other .c files in flags, and any library's folder with \"-Wl,-rpath,FOLDER\".",
         "compiled, but does not load: %s.", dlerror());
}

void *answer_requests(void *) {
  for (;;) Job(receive<Request>(1)[0]).answer();
}

}  // namespace

// Never returns. The first reply is a line with the types of the routine's parameters after y.
extern "C" void serve(const char *plain_path, const char *taped_path, const char *name) {
  const rlimit no_core_dump = {};
  setrlimit(RLIMIT_CORE, &no_core_dump);
  signal(SIGPROF, SIG_DFL), signal(SIGALRM, SIG_DFL), signal(SIGCHLD, SIG_DFL);
  python = dup(0), real_stdout = dup(1), real_stderr = dup(2);
  nowhere = open("/dev/null", O_RDWR), dup2(nowhere, 0);

  plain_routine = dlsym(load(plain_path), name);
  if (!plain_routine) refuse("Remove its `static`.", "is not visible outside %s.", "its file");
  reinterpret_cast<void (*)(Routine *)>(dlsym(load(taped_path), "extautograd_describe"))(&routine);
  for (const char *kind = routine.kinds; *kind; kind++)
    dprintf(python, *kind == 'a' ? ", int *" : ", int");
  dprintf(python, "\n");

  pthread_attr_t attributes;
  pthread_t thread;
  pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, kStackBytes);
  if (const int error = pthread_create(&thread, &attributes, answer_requests, nullptr)) {
    refuse("Try again.", "cannot be started: %s.", strerror(error));
  }
  // If Python is killed, a routine that is stuck in a loop must not outlive it.
  pollfd hangup = {python, 0, 0};
  while (poll(&hangup, 1, -1) < 1) continue;
  _exit(0);
}

}  // namespace extautograd

#include "runtime/serving/servables/runners/process.h"

#include <ATen/EmptyTensor.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "runtime/common/text.h"
#include "runtime/common/text_arrays.h"

namespace jitney::serving {
namespace {

// Only the pages that have been written take memory.
constexpr size_t kSharedBytes = size_t{8} << 30;
constexpr size_t kKeptSharedBytes = size_t{32} << 20;
constexpr size_t kArrayAlignment = 64;
constexpr size_t kMaxLineBytes = size_t{64} << 10;
constexpr int kExitCheckMilliseconds = 50;
// The child gets its descriptors as 1 to 5, so ours must not lie there.
constexpr int kFirstFreeDescriptor = 10;

std::string system_reason(int code) { return std::system_category().message(code); }

Descriptor out_of_the_way(const Descriptor& descriptor) {
  return Descriptor(fcntl(descriptor.get(), F_DUPFD_CLOEXEC, kFirstFreeDescriptor));
}

// Our end, and the child's.
std::pair<Descriptor, Descriptor> open_pair(bool is_socket) {
  std::array ends{-1, -1};
  std::ignore = is_socket ? socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data())
                          : pipe2(ends.data(), O_CLOEXEC);
  Descriptor ours(ends[0]);
  return {std::move(ours), out_of_the_way(Descriptor(ends[1]))};
}

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

// The child leads a process group, so that Ctrl-C reaches only the server, which stops it in order.
int spawn(Launch launch, std::initializer_list<int> descriptors) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  int target = STDOUT_FILENO;
  for (const int source : descriptors) posix_spawn_file_actions_adddup2(&actions, source, target++);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
  pid_t id = 0;
  const int error =
      posix_spawn(&id, launch.command.at(0).c_str(), &actions, &attributes,
                  pointers_to(launch.command).data(), pointers_to(launch.environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail<Error>("cannot start Python: ", system_reason(error));
  return id;
}

// Cuts what arrives through a pipe into lines.
struct LineReader {
  // Returns whether there may be more to read now.
  bool read_some() {
    std::array<char, 16384> block{};
    const ssize_t count = read(watched.fd, block.data(), block.size());
    if (count == 0) watched.fd = -1;
    pending.append(block.data(), std::max<ssize_t>(count, 0));
    size_t start = 0;
    for (size_t end = 0; (end = pending.find('\n', start)) != std::string::npos; start = end + 1) {
      if (end > start) on_line(std::string_view(pending).substr(start, end - start));
    }
    pending.erase(0, start);
    if (pending.size() > kMaxLineBytes) on_line(std::exchange(pending, {}));
    return count > 0;
  }

  pollfd& watched;
  const std::function<void(std::string_view)>& on_line;
  std::string pending = {};
};

std::string describe_exit(const siginfo_t& status) {
  if (status.si_pid == 0) return "it has ended";
  if (status.si_code == CLD_EXITED) return c10::str("it exited with status ", status.si_status);
  return c10::str("it was killed by signal ", status.si_status,
                  status.si_status == SIGKILL ? ", perhaps for lack of memory" : "");
}

}  // namespace

Descriptor::Descriptor(int number) : number_(number) {
  if (number < 0) fail<Error>("cannot start Python: ", system_reason(errno));
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

void Process::Unmap::operator()(char* memory) const { munmap(memory, kSharedBytes); }

Process::Process(const Launch& launch, Listener listener) : listener_(std::move(listener)) {
  const Descriptor shared = out_of_the_way(Descriptor(memfd_create("jitney", MFD_CLOEXEC)));
  void* mapped =
      ftruncate(shared.get(), kSharedBytes) != 0
          ? MAP_FAILED
          : mmap(nullptr, kSharedBytes, PROT_READ | PROT_WRITE, MAP_SHARED, shared.get(), 0);
  if (mapped == MAP_FAILED) fail<Error>("cannot map shared memory: ", system_reason(errno));
  memory_.reset(static_cast<char*>(mapped));
  madvise(mapped, kSharedBytes, MADV_DONTDUMP);
  auto control = open_pair(true), output = open_pair(false), events = open_pair(false);
  socket_.emplace(std::move(control.first));
  std::promise<void> started;
  std::promise<std::string> ended;
  std::future<void> start = started.get_future();
  fate_ = ended.get_future();
  watcher_ =
      std::jthread([&, started = std::move(started), ended = std::move(ended),
                    lines = std::move(output.first), notes = std::move(events.first)]() mutable {
        try {
          id_ = spawn(launch, {output.second.get(), output.second.get(), control.second.get(),
                               shared.get(), events.second.get()});
        } catch (const std::exception&) {
          return started.set_exception(std::current_exception());
        }
        started.set_value();
        ended.set_value(watch(lines, notes));
        listener_.on_exit();
      });
  start.get();
}

// The end of a pipe does not tell that the process has ended, since its children may hold it too.
std::string Process::watch(const Descriptor& output, const Descriptor& events) {
  std::array watched{pollfd{output.get(), POLLIN, 0}, pollfd{events.get(), POLLIN, 0}};
  std::array readers{LineReader{watched[0], listener_.on_output},
                     LineReader{watched[1], listener_.on_event}};
  for (const pollfd& pipe : watched) fcntl(pipe.fd, F_SETFL, O_NONBLOCK);
  siginfo_t status{};
  while (waitid(P_PID, id_, &status, WEXITED | WNOHANG | WNOWAIT) == 0 && status.si_pid == 0) {
    poll(watched.data(), watched.size(), watched[1].fd < 0 ? 1 : kExitCheckMilliseconds);
    for (LineReader& reader : readers) {
      if (reader.watched.revents != 0) reader.read_some();
    }
  }
  kill();
  {
    const std::scoped_lock lock(reaping_);
    waitpid(id_, nullptr, 0);
    is_reaped_ = true;
  }
  constexpr int kBlocksInAPipe = 8;
  for (LineReader& reader : readers) {
    for (int i = 0; i < kBlocksInAPipe && reader.read_some();) ++i;
    if (!reader.pending.empty()) reader.on_line(reader.pending);
  }
  return describe_exit(status);
}

void Process::kill() {
  const std::scoped_lock lock(reaping_);
  is_alive_ = false;
  if (is_reaped_) return;
  ::kill(-id_, SIGKILL);
  ::kill(id_, SIGKILL);  // It may have left its group.
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the constructor has set it.
  shutdown(socket_->get(), SHUT_RDWR);
}

void Process::report_end() {
  wait(std::chrono::seconds(1));  // A process that is exiting gets to tell its own status.
  kill();
  fail<Error>("the model's Python process has ended: ", fate());
}

char* Process::claim(size_t bytes) {
  used_ = (used_ + kArrayAlignment - 1) / kArrayAlignment * kArrayAlignment;
  if (bytes > kSharedBytes - used_) fail<InputError>("a batch for Python may hold at most 8 GiB");
  return memory_.get() + std::exchange(used_, used_ + bytes);
}

// A reference is [name, dtype, shape, offset, size]. Each string has its length before it.
json::array Process::write_arrays(const NamedValues& values) {
  json::array references;
  references.reserve(values.size());
  for (const auto& [name, value] : values) {
    const auto add = [&, &name = name](const std::string& dtype, at::IntArrayRef shape,
                                       size_t size) {
      char* place = claim(size);
      references.push_back(json::array{name, dtype, json::array(shape.begin(), shape.end()),
                                       place - memory_.get(), size});
      return place;
    };
    if (value.isTensor()) {
      const at::Tensor dense = value.toTensor().cpu().resolve_neg().contiguous();
      char* place = add(dtype_name(dense.scalar_type()), dense.sizes(), dense.nbytes());
      if (dense.numel() > 0) std::memcpy(place, dense.const_data_ptr(), dense.nbytes());
      continue;
    }
    const TextArray text = text_array(value, std::nullopt);
    size_t size = 0;
    for (const c10::IValue& item : text.strings)
      size += sizeof(uint32_t) + item.toStringRef().size();
    char* place = add("text", text.shape, size);
    for (const c10::IValue& item : text.strings) {
      const auto length = static_cast<uint32_t>(item.toStringRef().size());
      std::memcpy(place, &length, sizeof length);
      place = std::ranges::copy(item.toStringRef(), place + sizeof length).out;
    }
  }
  return references;
}

std::string_view Process::span(uint64_t offset, uint64_t size) const {
  if (offset > kSharedBytes || size > kSharedBytes - offset) {
    fail<Error>("the model's Python process has sent a damaged message");
  }
  return {memory_.get() + offset, size};
}

NamedValues Process::read_arrays(const json::array& references) const {
  NamedValues values;
  values.reserve(references.size());
  for (const json::value& reference : references) {
    const auto shape = json::value_to<std::vector<int64_t>>(reference.at(2));
    std::string_view bytes =
        span(reference.at(3).to_number<uint64_t>(), reference.at(4).to_number<uint64_t>());
    NamedValue& value = values.emplace_back(NamedValue{text_of(reference.at(0)), {}});
    bool is_whole = false;
    if (reference.at(1) == "text") {
      std::vector<c10::IValue> strings;
      for (uint32_t length = 0; bytes.size() >= sizeof length;) {
        std::memcpy(&length, bytes.data(), sizeof length);
        strings.emplace_back(std::string(bytes.substr(sizeof length, length)));
        bytes = bytes.substr(sizeof length + length);
      }
      is_whole = std::ssize(strings) == c10::multiply_integers(shape);
      if (is_whole) value.value = nest_text(strings, shape);
    } else {
      const at::Tensor tensor =
          at::detail::empty_cpu(shape, c10::getStringToDtypeMap().at(text_of(reference.at(1))));
      is_whole = tensor.nbytes() == bytes.size();
      if (is_whole) std::ranges::copy(bytes, static_cast<char*>(tensor.mutable_data_ptr()));
      value.value = tensor;
    }
    if (!is_whole) fail<Error>("the model's Python process has sent a damaged array");
  }
  return values;
}

void Process::send(const json::value& message) {
  const std::string text = json::serialize(message);
  char* place = claim(text.size());
  std::ranges::copy(text, place);
  const std::array<uint64_t, 2> head{static_cast<uint64_t>(place - memory_.get()), text.size()};
  most_used_ = std::max(most_used_, std::exchange(used_, 0));
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the constructor has set it.
  if (TEMP_FAILURE_RETRY(::send(socket_->get(), &head, sizeof head, MSG_NOSIGNAL)) != sizeof head) {
    report_end();
  }
}

json::value Process::receive(std::optional<Clock::time_point> deadline) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the constructor has set it.
  pollfd watched{socket_->get(), POLLIN, 0};
  while (deadline && poll(&watched, 1, kExitCheckMilliseconds) <= 0) {
    if (Clock::now() >= *deadline) throw TimedOut("the model's Python process did not answer");
  }
  std::array<uint64_t, 2> head{};
  if (TEMP_FAILURE_RETRY(recv(watched.fd, &head, sizeof head, MSG_WAITALL)) != sizeof head) {
    report_end();
  }
  const std::string_view text = span(head[0], head[1]);
  most_used_ = std::max<size_t>(most_used_, head[0] + head[1]);
  return parse_json(text);
}

void Process::trim() {
  if (std::exchange(most_used_, 0) <= kKeptSharedBytes) return;
  madvise(memory_.get() + kKeptSharedBytes, kSharedBytes - kKeptSharedBytes, MADV_REMOVE);
}

}  // namespace jitney::serving

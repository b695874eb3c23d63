#include "runtime/engine/standalone/container.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <system_error>

#include "runtime/engine/plan/packing.h"
#include "runtime/engine/standalone/failure.h"
#include "runtime/engine/standalone/json.h"
#include "runtime/engine/standalone/known.h"

namespace jitney::engine::standalone {
namespace {

// A file begins with its header's length in eight bytes, and then these, with the checksum last.
constexpr std::string_view kMagic = R"({"__metadata__":{"jitney":")";
constexpr std::string_view kVersion = R"(1","checksum":")";
constexpr size_t kLengthBytes = 8, kChecksumDigits = 32, kCheckedFrom = 88;
constexpr size_t kChecksumAt = kLengthBytes + kMagic.size() + kVersion.size();
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // As in safetensors.

// The sum of the 32-bit words, and the sum of the running sums, both modulo 2^64. Lanes of words
// are summed apart, so that this runs at the speed of memory.
std::string checksum_of(std::string_view bytes) {
  constexpr size_t kLanes = 8;
  uint64_t sums[kLanes] = {}, running[kLanes] = {};
  const size_t rows = bytes.size() / sizeof(uint32_t[kLanes]);
  for (size_t row = 0; row < rows; ++row) {
    uint32_t words[kLanes];
    std::memcpy(words, bytes.data() + row * sizeof words, sizeof words);
#pragma GCC unroll 8
    for (size_t i = 0; i < kLanes; ++i) running[i] += sums[i] += words[i];
  }
  uint64_t first = 0;
  uint64_t second = 0;
  for (size_t i = 0; i < kLanes; ++i) {
    first += sums[i];
    second += kLanes * running[i] - i * sums[i];
  }
  for (size_t at = rows * sizeof(uint32_t[kLanes]); at < bytes.size(); at += sizeof(uint32_t)) {
    uint32_t word = 0;
    std::memcpy(&word, bytes.data() + at, std::min(sizeof word, bytes.size() - at));
    second += first += word;
  }
  char text[kChecksumDigits + 1];
  std::snprintf(text, sizeof text, "%016" PRIx64 "%016" PRIx64, first, second);
  return text;
}

// Returns where the tensors' data begins.
size_t check_start(std::string_view start, uint64_t file_bytes) {
  if (!has_magic(start)) {
    throw Failure(JITNEY_BAD_FILE,
                  "it is not a .jitney file; make one with `jitney compile MODEL OUT.jitney`");
  }
  if (start.size() < kCheckedFrom) refuse_file("it is cut short");
  if (!start.substr(kLengthBytes + kMagic.size()).starts_with(kVersion)) {
    throw Failure(
        JITNEY_BAD_FILE,
        "its format is newer than version 1, which this engine reads; upgrade the engine");
  }
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > kMaxHeaderBytes) refuse_file("its header is over the limit of 100 MB");
  if (kLengthBytes + length > file_bytes) refuse_file("it is cut short");
  return kLengthBytes + length;
}

DType stored_dtype(std::string_view name) {
  if (name == "F32") return DType::float32;
  if (name == "F64") return DType::float64;
  if (name == "I64") return DType::int64;
  if (name == "U8") return DType::uint8;
  if (name != "BOOL") refuse_file("a tensor has an unknown dtype");
  return DType::boolean;
}

Container parse(const std::shared_ptr<FloatBuffer>& memory, size_t size, size_t data_at) {
  char* const file = reinterpret_cast<char*>(memory->data());
  if (checksum_of({file + kCheckedFrom, size - kCheckedFrom}) !=
      std::string_view(file + kChecksumAt, kChecksumDigits)) {
    refuse_file("it is cut short, or its checksum differs");
  }
  return reading_json(
      {file + kLengthBytes, data_at - kLengthBytes}, [&](const json::value& header) {
        Container container;
        size_t next = data_at;
        for (const auto& [name, entry] : header.as_object()) {
          if (name == "__metadata__") {
            for (const auto& [key, text] : entry.as_object())
              container.metadata[key] = text.as_string();
            continue;
          }
          const DType dtype = stored_dtype(entry.at("dtype").as_string());
          Dims sizes;
          for (const json::value& length : entry.at("shape").as_array()) {
            sizes.push_back(length.as_int64());
            if (sizes[-1] < 0 || sizes[-1] > INT32_MAX) refuse_file("a size is out of range");
          }
          Dims bounded = sizes;  // An empty tensor's strides must not overflow either.
          std::ranges::replace(bounded, 0, 1);
          const auto bytes =
              static_cast<size_t>(std::min(bytes_of(dtype, sizes), bytes_of(dtype, bounded)));
          const json::value& offsets = entry.at("data_offsets");
          if (offsets.at(0) != next - data_at || offsets.at(1) != next + bytes - data_at ||
              bytes > size - next || (bytes > 0 && next % element_bytes(dtype) != 0)) {
            refuse_file("a tensor's offsets are wrong");
          }
          const auto tensor = std::make_shared<StoredTensor>(memory, file + next);
          describe_constant(*tensor, dtype, sizes);
          container.tensors[name] = tensor;
          next += bytes;
        }
        if (next != size) refuse_file("it has bytes after its last tensor");
        return container;
      });
}

std::shared_ptr<FloatBuffer> memory_for(size_t bytes) {
  return std::make_shared<FloatBuffer>(static_cast<int64_t>(bytes / sizeof(float) + 1));
}

}  // namespace

bool has_magic(std::string_view start) {
  return start.size() > kLengthBytes && start.substr(kLengthBytes).starts_with(kMagic);
}

void update_checksum(std::span<char> file) {
  if (file.size() < kCheckedFrom) return;
  checksum_of({file.data() + kCheckedFrom, file.size() - kCheckedFrom})
      .copy(file.data() + kChecksumAt, kChecksumDigits);
}

const void* StoredTensor::read() const {
  if (source_ != nullptr) std::exchange(source_, nullptr)->unpack(reinterpret_cast<float*>(data_));
  return data_;
}

const void* StoredTensor::pin() const {
  is_pinned_ = true;
  return read();
}

void StoredTensor::free_if_packed() {
  const auto exact = std::ranges::find(packings, false, &PackedWeights::is_bfloat16);
  if (is_pinned_ || source_ != nullptr || exact == packings.end()) return;
  static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* first = data_;
  auto room = static_cast<size_t>(bytes_of(dtype, sizes));
  if (std::align(page, page, first, room) == nullptr) return;
  source_ = exact->get();
  madvise(first, room / page * page, MADV_DONTNEED);
}

Container Container::from_memory(std::string_view bytes) {
  const size_t data_at = check_start(bytes.substr(0, kCheckedFrom), bytes.size());
  const auto memory = memory_for(bytes.size());
  std::memcpy(memory->data(), bytes.data(), bytes.size());
  return parse(memory, bytes.size(), data_at);
}

Container Container::from_path(const char* path) {
  const auto fail_with_errno = [] {
    throw Failure(JITNEY_BAD_FILE, std::generic_category().message(errno) + "; check the path");
  };
  struct File {
    ~File() { close(descriptor); }
    int descriptor;
  };
  const File file{open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status{};
  if (file.descriptor < 0 || fstat(file.descriptor, &status) != 0) fail_with_errno();
  if (!S_ISREG(status.st_mode)) {
    throw Failure(JITNEY_BAD_FILE, "it is not a file; pass the path of a .jitney file");
  }
  const auto read_start = [&](void* to, size_t count) {
    for (size_t done = 0; done < count;) {
      const ssize_t got = pread(file.descriptor, static_cast<char*>(to) + done, count - done,
                                static_cast<off_t>(done));
      if (got == 0) refuse_file("it is cut short");
      if (got < 0 && errno != EINTR) fail_with_errno();
      done += std::max<ssize_t>(got, 0);
    }
  };
  const auto size = static_cast<size_t>(status.st_size);
  std::string start(std::min(size, kCheckedFrom), '\0');
  read_start(start.data(), start.size());
  const size_t data_at = check_start(start, size);
  const auto memory = memory_for(size);
  read_start(memory->data(), size);
  return parse(memory, size, data_at);
}

}  // namespace jitney::engine::standalone

#include "runtime/backends/checksums.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>

#include "jitney/error.h"
#include "runtime/common/text.h"

namespace jitney {
namespace {

[[noreturn]] void refuse_truncated() {
  fail<LoadError>("the file is truncated or damaged; copy or download it again");
}

template <class T>
T field(std::string_view bytes, size_t at) {
  if (at + sizeof(T) > bytes.size()) refuse_truncated();
  T value;
  std::memcpy(&value, bytes.data() + at, sizeof value);
  return value;
}

}  // namespace

// Offsets are those of the zip specification's end record, its 64-bit forms, and its entries.
Checksums read_checksums(const caffe2::serialize::ReadAdapterInterface& file) {
  const auto read = [&](uint64_t at, uint64_t count) {
    if (at > file.size() || count > file.size() - at) refuse_truncated();
    std::string bytes(count, '\0');
    file.read(at, bytes.data(), count, "reading the zip directory");
    return bytes;
  };
  const uint64_t tail_size = std::min<uint64_t>(file.size(), 66'000);  // Past the longest comment.
  const std::string tail = read(file.size() - tail_size, tail_size);
  const size_t end = tail.rfind("PK\5\6");
  if (end == std::string::npos) refuse_truncated();
  uint64_t size = field<uint32_t>(tail, end + 12);
  uint64_t offset = field<uint32_t>(tail, end + 16);
  if (end >= 20 && tail.compare(end - 20, 4, "PK\6\7") == 0) {
    const std::string wide = read(field<uint64_t>(tail, end - 12), 56);
    size = field<uint64_t>(wide, 40);
    offset = field<uint64_t>(wide, 48);
  }

  const std::string directory = read(offset, size);
  Checksums checksums;
  for (size_t at = 0; at < directory.size();) {
    const size_t name_size = field<uint16_t>(directory, at + 28);
    if (directory.compare(at, 4, "PK\1\2") != 0 || at + 46 > directory.size()) refuse_truncated();
    const std::string name = directory.substr(at + 46, name_size);
    checksums[name.substr(name.find('/') + 1)] = field<uint32_t>(directory, at + 16);
    at +=
        46 + name_size + field<uint16_t>(directory, at + 30) + field<uint16_t>(directory, at + 32);
  }
  return checksums;
}

void verify_checksums(const Checksums& checksums, caffe2::serialize::PyTorchStreamReader& reader) {
  for (const auto& [name, expected] : checksums) {
    // torch can be told to write zeros for checksums, and tools leave files outside the top folder.
    if (expected == 0 || !reader.hasRecord(name)) continue;
    const auto [data, size] = reader.getRecord(name);
    if (crc32_z(0, static_cast<const Bytef*>(data.get()), size) != expected) {
      fail<LoadError>("the file is damaged (", name,
                      " fails its checksum); copy or download it again");
    }
  }
}

}  // namespace jitney

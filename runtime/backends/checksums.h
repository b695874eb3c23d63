// torch writes a CRC for every record of an archive but does not check it, so damaged weights
// would load and give wrong answers.
#pragma once

#include <caffe2/serialize/inline_container.h>

#include <map>
#include <string>

namespace jitney {

// Each record's CRC-32, by its name without the archive's top folder.
using Checksums = std::map<std::string, uint32_t>;

// Reads the zip file's central directory. Throws LoadError if the file has none.
Checksums read_checksums(const caffe2::serialize::ReadAdapterInterface& file);

// Throws LoadError.
void verify_checksums(const Checksums& checksums, caffe2::serialize::PyTorchStreamReader& reader);

}  // namespace jitney

#include "runtime/serving/protocol/compression.h"

#include <zlib.h>

#include <boost/beast/core/string.hpp>
#include <climits>
#include <memory>

#include "runtime/common/text.h"
#include "runtime/serving/protocol/responses.h"

namespace jitney::protocol {
namespace {

constexpr size_t kWorthCompressing = 1024;
constexpr size_t kMaxZlibChunk = UINT_MAX;  // zlib counts its buffers in 32 bits.

// Adding 16 makes zlib use gzip's framing in place of its own.
int window_bits(Encoding encoding) { return MAX_WBITS + (encoding == Encoding::gzip ? 16 : 0); }

// Points zlib at the parts of the input and the output that it has not used yet.
void set_buffers(z_stream& stream, std::string_view input, std::string& output) {
  stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(input.data())) + stream.total_in;
  stream.avail_in = static_cast<uInt>(std::min(input.size() - stream.total_in, kMaxZlibChunk));
  stream.next_out = reinterpret_cast<Bytef*>(output.data()) + stream.total_out;
  stream.avail_out = static_cast<uInt>(std::min(output.size() - stream.total_out, kMaxZlibChunk));
}

using ZlibCleanup = std::unique_ptr<z_stream, int (*)(z_stream*)>;

}  // namespace

Encoding request_encoding(std::optional<std::string_view> header) {
  const auto is = [&](const char* name) {
    return boost::beast::iequals({header->data(), header->size()}, name);
  };
  if (!header || header->empty() || is("identity")) return Encoding::identity;
  if (is("gzip") || is("x-gzip")) return Encoding::gzip;
  if (is("deflate")) return Encoding::deflate;
  throw HttpError(
      415,
      "this Content-Encoding is not supported; use gzip or deflate, or send the body uncompressed");
}

Encoding response_encoding(std::optional<std::string_view> header) {
  const auto accepts = [&](std::string_view name) {
    const size_t at = header->find(name);
    if (at == std::string_view::npos) return false;
    const std::string_view entry = header->substr(at, header->find(',', at) - at);
    const size_t weight = entry.find("q=");
    return weight == std::string_view::npos ||
           entry.find_first_of("123456789", weight) != std::string_view::npos;
  };
  if (!header) return Encoding::identity;
  return accepts("gzip")      ? Encoding::gzip
         : accepts("deflate") ? Encoding::deflate
                              : Encoding::identity;
}

std::string decompress(std::string_view body, Encoding encoding, size_t limit) {
  z_stream stream{};
  if (inflateInit2(&stream, window_bits(encoding)) != Z_OK) throw std::bad_alloc();
  const ZlibCleanup cleanup(&stream, inflateEnd);
  std::string plain;
  int status = Z_OK;
  while (status == Z_OK) {
    plain.resize(std::min(std::max(2 * stream.total_out, 4 * body.size() + 64), limit + 1));
    set_buffers(stream, body, plain);
    status = inflate(&stream, Z_NO_FLUSH);
    if (stream.total_out > limit) {
      throw HttpError(413, c10::str("the body is over the limit of ", limit, " bytes once it is ",
                                    "decompressed; send less, or raise --max-body-mb"));
    }
  }
  if (status != Z_STREAM_END || stream.total_in != body.size()) {
    fail<InputError>("the body is not what its Content-Encoding says, or is cut short");
  }
  plain.resize(stream.total_out);
  return plain;
}

void compress(Response& response, Encoding encoding) {
  const std::string& plain = response.body;
  if (encoding == Encoding::identity || plain.size() < kWorthCompressing) return;
  z_stream stream{};
  if (deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, window_bits(encoding), /*memLevel=*/8,
                   Z_DEFAULT_STRATEGY) != Z_OK) {
    return;  // An uncompressed response is always valid.
  }
  const ZlibCleanup cleanup(&stream, deflateEnd);
  std::string packed(deflateBound(&stream, plain.size()), '\0');
  set_buffers(stream, plain, packed);
  if (deflate(&stream, Z_FINISH) != Z_STREAM_END || stream.total_in != plain.size()) return;
  packed.resize(stream.total_out);
  response.body = std::move(packed);
  response.content_encoding = encoding == Encoding::gzip ? "gzip" : "deflate";
}

}  // namespace jitney::protocol

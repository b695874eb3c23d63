// Beast has the deflate algorithm, but neither of the frames around it.
#include "runtime/serving/protocol/compression.h"

#include <boost/beast/core/string.hpp>
#include <boost/beast/zlib/deflate_stream.hpp>
#include <boost/beast/zlib/inflate_stream.hpp>
#include <boost/crc.hpp>

#include "runtime/common/text.h"
#include "runtime/serving/protocol/messages.h"

namespace jitney::protocol {
namespace {

namespace zlib = boost::beast::zlib;
using namespace std::string_view_literals;

constexpr size_t kWorthCompressing = 1024;

[[noreturn]] void refuse_damaged() {
  fail<InputError>("the body is not what its Content-Encoding says, or is cut short");
}

std::string trailer_of(std::string_view plain, Encoding encoding) {
  std::string trailer;
  const auto append = [&](uint32_t value, std::initializer_list<int> shifts) {
    for (const int shift : shifts) trailer += static_cast<char>(value >> shift);
  };
  if (encoding == Encoding::gzip) {
    boost::crc_32_type crc;
    crc.process_bytes(plain.data(), plain.size());
    append(crc.checksum(), {0, 8, 16, 24});
    append(static_cast<uint32_t>(plain.size()), {0, 8, 16, 24});
    return trailer;
  }
  uint32_t low = 1;  // Adler-32.
  uint32_t high = 0;
  for (size_t at = 0; at < plain.size(); at += 4096, low %= 65521, high %= 65521) {
    for (const unsigned char byte : plain.substr(at, 4096)) high += low += byte;
  }
  append(high << 16 | low, {24, 16, 8, 0});
  return trailer;
}

std::string_view skip_header(std::string_view body, Encoding encoding) {
  const auto take = [&](size_t count) {
    if (count > body.size()) refuse_damaged();
    const std::string_view taken = body.substr(0, count);
    body.remove_prefix(count);
    return taken;
  };
  const auto byte = [&] { return static_cast<unsigned char>(take(1)[0]); };
  if (encoding == Encoding::deflate) {
    const unsigned method = byte();
    const unsigned flags = byte();
    if ((method & 15) != 8 || (method * 256 + flags) % 31 != 0 || (flags & 32) != 0)
      refuse_damaged();
    return body;
  }
  if (take(3) != "\x1F\x8B\x08") refuse_damaged();
  const unsigned flags = byte();
  take(6);
  if ((flags & 4) != 0) {
    const size_t low = byte();
    take(low + size_t{256} * byte());
  }
  for (const unsigned text : {8, 16}) {  // A file's name, and a comment.
    while ((flags & text) != 0 && byte() != 0) {
    }
  }
  if ((flags & 2) != 0) take(2);
  return body;
}

}  // namespace

Encoding request_encoding(std::optional<std::string_view> header) {
  const auto is = [&](const char* name) {
    return boost::beast::iequals({header->data(), header->size()}, name);
  };
  if (!header || header->empty() || is("identity")) return Encoding::identity;
  if (is("gzip") || is("x-gzip")) return Encoding::gzip;
  if (is("deflate")) return Encoding::deflate;
  throw Refusal(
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
  body = skip_header(body, encoding);
  zlib::inflate_stream stream;
  zlib::z_params z{};
  z.next_in = body.data();
  z.avail_in = body.size();
  std::string plain;
  boost::system::error_code error;
  while (error != zlib::error::end_of_stream) {
    const size_t done = z.total_out;
    plain.resize(std::min(std::max(2 * done, 4 * body.size() + 64), limit + 1));
    z.next_out = plain.data() + done;
    z.avail_out = plain.size() - done;
    error = {};
    stream.write(z, zlib::Flush::sync, error);
    if (z.total_out > limit) {
      throw Refusal(413, c10::str("the body is over the limit of ", limit, " bytes once it is ",
                                  "decompressed; send less, or raise --max-body-mb"));
    }
    const bool only_full = z.avail_out == 0 && (!error || error == zlib::error::need_buffers);
    if (error != zlib::error::end_of_stream && !only_full) refuse_damaged();
  }
  plain.resize(z.total_out);
  if (!body.ends_with(trailer_of(plain, encoding))) refuse_damaged();
  return plain;
}

void compress(Response& response, Encoding encoding) {
  const std::string& plain = response.body;
  if (encoding == Encoding::identity || plain.size() < kWorthCompressing) return;
  const bool gzip = encoding == Encoding::gzip;
  std::string packed(gzip ? "\x1F\x8B\x08\0\0\0\0\0\x04\xFF"sv : "\x78\x01"sv);
  const size_t header = packed.size();
  zlib::deflate_stream stream;
  stream.reset(/*level=*/1, /*windowBits=*/15, /*memLevel=*/8, zlib::Strategy::normal);
  packed.resize(header + stream.upper_bound(plain.size()) + 64);
  zlib::z_params z{};
  z.next_in = plain.data();
  z.avail_in = plain.size();
  z.next_out = packed.data() + header;
  z.avail_out = packed.size() - header;
  boost::system::error_code error;
  stream.write(z, zlib::Flush::finish, error);
  if (error != zlib::error::end_of_stream) return;
  packed.resize(header + z.total_out);
  response.body = packed + trailer_of(plain, encoding);
  response.content_encoding = gzip ? "gzip" : "deflate";
}

}  // namespace jitney::protocol

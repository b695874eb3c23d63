// A libFuzzer target for all that reads a request's body. The first byte chooses the route.
#include "runtime/serving/protocol/compression.h"
#include "runtime/serving/protocol/decode.h"
#include "runtime/serving/protocol/encode.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace jitney::protocol;
  if (size < 2) return 0;
  static const jitney::ServerOptions limits;
  static const jitney::Signature signature{{{"x", "Tensor", at::kFloat, {{{{}, "n"}, {2, ""}}}}},
                                           {}};
  std::string body(reinterpret_cast<const char*>(data) + 2, size - 2);
  try {
    if (data[0] % 4 > 1)
      body = decompress(body, data[0] % 4 == 2 ? Encoding::gzip : Encoding::deflate, 1 << 16);
    // The second byte counts those at the end that are not JSON.
    const std::optional<size_t> json =
        data[0] % 4 == 1 ? std::optional(body.size() - data[1]) : std::nullopt;
    const Decoded decoded = decode_inference(body, json, signature, limits);
    jitney::Response echo = encode_inference("{\"a\":1", decoded.format, signature, decoded.inputs);
    const std::string plain = echo.body;
    compress(echo, Encoding::gzip);
    if (!echo.content_encoding.empty() &&
        decompress(echo.body, Encoding::gzip, SIZE_MAX - 1) != plain)
      abort();
  } catch (const jitney::Error&) {  // Any other exception would have been a 500.
  }
  return 0;
}

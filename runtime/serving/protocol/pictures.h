// Inference requests whose body is a picture file, by itself or in a multipart form.
#pragma once

#include "runtime/serving/protocol/decode.h"

namespace jitney::protocol {

// Whether the bytes begin as a picture file does.
bool is_picture(std::string_view body);

// Whether a Content-Type is multipart/form-data.
bool is_form(std::string_view content_type);

// The one picture in a form (RFC 7578), as a view of `body`. Throws InputError.
std::string_view picture_in_form(std::string_view body, std::string_view content_type);

// Makes the picture the model's only input. Throws InputError and Refusal.
Decoded decode_picture(std::string_view picture, const Signature& signature,
                       const ServerOptions& options);

}  // namespace jitney::protocol

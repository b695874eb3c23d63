// The rules of RFC 9110 and 9112 that Beast's parser leaves to a server.
#pragma once

#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "jitney/request.h"

namespace jitney::http {

// Turns an absolute target into a path and a Host. Throws HttpError if the length of the body is
// ambiguous, since a proxy might then disagree on where the next request begins.
void normalize_head(boost::beast::http::request<boost::beast::http::string_body>& request);

void append_head(const Response& response, bool keep_alive, std::string& out);

}  // namespace jitney::http

#include "runtime/serving/http/messages.h"

#include <iomanip>
#include <sstream>

#include "runtime/serving/protocol/responses.h"

namespace jitney::http {
namespace {

std::string_view current_date() {
  thread_local std::time_t formatted = 0;
  thread_local std::string date;
  if (const std::time_t now = std::time(nullptr); std::exchange(formatted, now) != now) {
    std::tm parts{};
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text << std::put_time(gmtime_r(&now, &parts), "%a, %d %b %Y %H:%M:%S GMT");
    date = text.str();
  }
  return date;
}

}  // namespace

void normalize_head(boost::beast::http::request<boost::beast::http::string_body>& request) {
  using boost::beast::iequals;
  using boost::beast::http::field;
  if (const size_t encodings = request.count(field::transfer_encoding); encodings > 0) {
    if (encodings > 1 || !iequals(request[field::transfer_encoding], "chunked") ||
        request.version() < 11 || request.count(field::content_length) > 0) {
      throw protocol::HttpError(400,
                                "the only Transfer-Encoding is chunked, in HTTP/1.1 and without a "
                                "Content-Length; use Content-Encoding to compress a body");
    }
  }
  if (request.target().starts_with('/')) return;
  const std::string target(request.target());
  const size_t scheme = target.find("://");
  if (scheme == std::string::npos ||
      !(iequals(target.substr(0, scheme), "http") || iequals(target.substr(0, scheme), "https"))) {
    return;
  }
  const size_t host = scheme + 3;
  const size_t path = std::min(target.find_first_of("/?", host), target.size());
  request.set(field::host, target.substr(host, path - host));
  request.target(target.compare(path, 1, "/") == 0 ? target.substr(path)
                                                   : "/" + target.substr(path));
}

void append_head(const Response& response, bool keep_alive, std::string& out) {
  namespace beast_http = boost::beast::http;
  const auto reason = beast_http::obsolete_reason(beast_http::int_to_status(response.status));
  out.append("HTTP/1.1 ").append(std::to_string(response.status)).append(" ");
  out.append(reason.data(), reason.size());
  out.append("\r\nContent-Length: ").append(std::to_string(response.body.size()));
  out.append("\r\nDate: ").append(current_date());
  response.for_each_header([&](std::string_view name, std::string_view value) {
    out.append("\r\n").append(name).append(": ").append(value);
  });
  out.append(keep_alive ? "\r\nConnection: keep-alive\r\n\r\n" : "\r\nConnection: close\r\n\r\n");
}

}  // namespace jitney::http

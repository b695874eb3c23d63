// Decides who may use the server: the API key, and the checks that keep web pages out.
#pragma once

#include "jitney/request.h"
#include "jitney/serving_options.h"

namespace jitney::protocol {

class Access {
 public:
  // Reads JITNEY_API_KEY if the options have no key. Throws Error for an empty key, and for an
  // entry of allow_origins that is neither an origin nor a host.
  explicit Access(const ServerOptions& options);

  // Throws HttpError with 403 for a foreign Origin (cross-site request forgery), and for a foreign
  // Host on a loopback address (DNS rebinding). Returns the value for Access-Control-Allow-Origin,
  // which is empty unless allow_origins names the request's Origin.
  [[nodiscard]] std::string_view check_site(const Request& request) const;

  // Throws HttpError with 401 if the server has a key and the request lacks it.
  void check_key(const Request& request) const;

  [[nodiscard]] bool has_key() const { return key_.has_value(); }

 private:
  [[nodiscard]] bool accepts_host(std::string_view host) const;

  std::optional<std::string> key_;
  std::string own_host_;
  std::vector<std::string> origins_;
  bool any_origin_ = false;
};

}  // namespace jitney::protocol

// Typed access to the objects in a request. A gRPC message is put into the same form.
#pragma once

#include "jitney/error.h"
#include "runtime/common/json.h"
#include "runtime/common/text.h"

namespace jitney::protocol {

// What a request may hold besides its tensors' elements. Each value costs about 100 bytes.
constexpr size_t kMaxRequestValues = 50'000;
constexpr size_t kMaxRequestText = size_t{1} << 20;

// Counts those values and their text. Throws InputError past either limit.
class RequestSize {
 public:
  void add(size_t values, size_t text_bytes) {
    values_ += values;
    text_ += text_bytes;
    if (values_ > kMaxRequestValues || text_ > kMaxRequestText) {
      fail<InputError>("apart from its tensors' data, the request has over ", kMaxRequestValues,
                       " values or 1 MiB of text; name fewer inputs and outputs");
    }
  }

 private:
  size_t values_ = 0, text_ = 0;
};

// Reads the fields of one JSON object. Error messages call the object `subject`.
class Fields {
 public:
  Fields(const json::value& value, std::string subject)
      : object_(value.if_object()), subject_(std::move(subject)) {
    if (object_ == nullptr) refuse("must be a JSON object");
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail<InputError>(subject_, " ", parts...);
  }

  // Null if absent. JSON's null counts as absent.
  [[nodiscard]] const json::value* find(const char* key, json::kind kind) const {
    const json::value* value = object_->if_contains(key);
    if (value == nullptr || value->is_null()) return nullptr;
    if (value->kind() != kind) refuse("has a '", key, "' that is not ", kind_name(kind));
    return value;
  }

  [[nodiscard]] const json::value& get(const char* key, json::kind kind) const {
    const json::value* value = find(key, kind);
    if (value == nullptr) refuse("needs '", key, "', ", kind_name(kind));
    return *value;
  }

  [[nodiscard]] std::string text(const char* key) const {
    return std::string(get(key, json::kind::string).get_string());
  }

  [[nodiscard]] std::optional<bool> optional_flag(const char* key) const {
    const json::value* value = find(key, json::kind::bool_);
    return value == nullptr ? std::nullopt : std::optional(value->get_bool());
  }

  [[nodiscard]] bool flag(const char* key, bool fallback) const {
    return optional_flag(key).value_or(fallback);
  }

  [[nodiscard]] std::optional<int64_t> count(const char* key) const {
    const json::value* value = object_->if_contains(key);
    if (value == nullptr || value->is_null()) return std::nullopt;
    if (value->is_uint64()) return INT64_MAX;
    if (!value->is_int64() || value->get_int64() < 0) {
      refuse("has a '", key, "' that is not an integer from 0 up");
    }
    return value->get_int64();
  }

  // Zero and the empty string mean none.
  [[nodiscard]] std::optional<std::string> identifier(const char* key) const {
    const json::value* value = object_->if_contains(key);
    if (value != nullptr && value->is_string()) {
      if (value->get_string().size() > kMaxIdentifier) {
        refuse("has a '", key, "' of more than ", kMaxIdentifier, " bytes");
      }
      return *value == "" ? std::nullopt : std::optional(text(key));
    }
    return count(key).value_or(0) == 0 ? std::nullopt : std::optional(json::serialize(*value));
  }

  [[nodiscard]] Fields parameters() const {
    static const json::value none = json::object();
    const json::value* found = find("parameters", json::kind::object);
    if (found != nullptr && found->get_object().contains("shared_memory_region")) {
      refuse(
          "has the parameter 'shared_memory_region', which this server does not support; "
          "send the data itself");
    }
    return {found == nullptr ? none : *found, subject_};
  }

 private:
  static constexpr size_t kMaxIdentifier = 256;

  static const char* kind_name(json::kind kind) {
    if (kind == json::kind::string) return "a string";
    if (kind == json::kind::array) return "an array";
    if (kind == json::kind::object) return "an object";
    return kind == json::kind::bool_ ? "true or false" : "an integer";
  }

  const json::object* object_;
  std::string subject_;
};

}  // namespace jitney::protocol

#include "runtime/serving/protocol/tensor_reader.h"

#include <charconv>
#include <cmath>
#include <cstring>

#include "runtime/common/text_arrays.h"
#include "runtime/serving/protocol/datatypes.h"
#include "runtime/serving/protocol/fields.h"
#include "runtime/serving/protocol/memory.h"
#include "runtime/serving/protocol/plain_float.h"

namespace jitney::protocol {
namespace {

constexpr size_t kMaxRank = 16;
constexpr size_t kMaxQuotedValue = 40;
// A string's object, its block's header, and its places in two lists.
constexpr size_t kBytesPerString = 128;

template <class T, class Given>
std::optional<T> exactly(Given value) {
  if constexpr (std::is_same_v<T, bool>) {
    const auto number = static_cast<double>(value);
    return number == 0 || number == 1 ? std::optional(number == 1) : std::nullopt;
  } else if constexpr (std::is_same_v<Given, bool>) {
    return std::nullopt;
  } else if constexpr (std::is_integral_v<T> && std::is_integral_v<Given>) {
    return std::in_range<T>(value) ? std::optional(static_cast<T>(value)) : std::nullopt;
  } else if constexpr (std::is_integral_v<T>) {
    const bool fits = value >= static_cast<double>(std::numeric_limits<T>::min()) &&
                      value < std::ldexp(1.0, std::numeric_limits<T>::digits);
    return fits && value == std::trunc(value) ? std::optional(static_cast<T>(value)) : std::nullopt;
  } else {
    const auto number = static_cast<double>(value);
    const auto rounded = static_cast<T>(number);
    const bool overflows = std::isfinite(number) && !std::isfinite(static_cast<double>(rounded));
    return overflows ? std::nullopt : std::optional(rounded);
  }
}

template <class T>
bool parse_whole(std::string_view digits, T& value) {
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  return error == std::errc() && end == digits.end();
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

// Inlined, unlike std::find_if_not, whose call takes longer than the one or two steps here.
const char* skip(bool (*test)(char), const char* at, const char* end) {
  while (at != end && test(*at)) ++at;
  return at;
}

// Whether the number that begins here has none of the forms that from_chars takes and JSON does
// not: inf, .5, 5. and 05.
bool begins_as_in_json(const char* at, const char* end) {
  const char* first = at + (at < end && *at == '-' ? 1 : 0);
  const char* after = skip(is_digit, first, end);
  return after > first && (*first != '0' || after == first + 1) && end - after > 1 &&
         (*after != '.' || is_digit(after[1]));
}

// Returns the number's end, or null unless a finite float holds it.
const char* read_float(const char* at, const char* end, float& value) {
  if (const char* after = read_plain_float(at, end, value)) return after;
  if (!begins_as_in_json(at, end)) return nullptr;
  double real = 0;
  const auto [after, error] = std::from_chars(at, end, real);
  value = static_cast<float>(real);
  return error != std::errc() || std::isinf(value) ? nullptr : after;
}

}  // namespace

template <class... Parts>
void TensorReader::refuse(const Parts&... parts) const {
  fail<InputError>(subject(), " ", parts...);
}

TensorReader::TensorReader(const json::value& input, std::string name, size_t body_bytes)
    : name_(std::move(name)) {
  const Fields fields(input, subject());
  datatype_ = fields.text("datatype");
  const json::array& sizes = fields.get("shape", json::kind::array).get_array();
  if (sizes.size() > kMaxRank) refuse("has more than ", kMaxRank, " dimensions");
  double volume = 1;  // The product of the nonzero sizes, from which torch computes strides.
  for (const json::value& size : sizes) {
    boost::system::error_code inexact;
    const auto length = size.to_number<int64_t>(inexact);
    if (inexact || length < 0) {
      refuse("has the shape ", json::serialize(sizes).substr(0, 100),
             "; give its actual sizes, as integers from 0 up");
    }
    shape_.push_back(length);
    volume *= static_cast<double>(std::max<int64_t>(length, 1));
  }
  if (volume > 0x1p40) refuse("has the shape ", at::IntArrayRef(shape_), ", which is too large");
  count_ = c10::multiply_integers(shape_);
  dtype_ = dtype_of(datatype_);
  if (!dtype_ && datatype_ != kText) {
#define JITNEY_NAME(name, scalar, type) name ", "
    refuse("has the datatype '", datatype_.substr(0, kMaxQuotedValue), "'; use one of ",
           JITNEY_DATATYPES(JITNEY_NAME), kText);
#undef JITNEY_NAME
  }
  // Even an empty array of text has a list for each row.
  fits_in_body_ =
      (dtype_ ? static_cast<double>(count_) : volume) <= static_cast<double>(body_bytes);
}

size_t TensorReader::bytes() const {
  return count_ * (dtype_ ? c10::elementSize(*dtype_) : kBytesPerString);
}

void TensorReader::begin_array() {
  if (levels_.empty() && dtype_ && fits_in_body_) {
    tensor_ = allocate_tensor(shape_, *dtype_);
    data_ = tensor_.mutable_data_ptr();
  }
  if (!levels_.empty()) ++levels_.back().arrays;
  levels_.emplace_back();
}

// The nesting follows the shape, down to a level that is flat.
void TensorReader::end_array() {
  const Level level = levels_.pop_back_val();
  const auto rest = at::IntArrayRef(shape_).slice(std::min(levels_.size(), shape_.size()));
  is_well_nested_ &= level.arrays == 0
                         ? level.elements == c10::multiply_integers(rest)
                         : level.elements == 0 && rest.size() > 1 && level.arrays == rest[0];
}

int64_t TensorReader::next_position() {
  ++levels_.back().elements;
  return ++given_ <= count_ && fits_in_body_ ? given_ - 1 : -1;
}

void TensorReader::refuse_value(std::string_view as_written) const {
  refuse("has the value ", as_written.substr(0, kMaxQuotedValue), ", which ", datatype_,
         " cannot hold");
}

template <class Given>
void TensorReader::add(Given value, std::string_view as_written) {
  const int64_t position = next_position();
  bool fits = false;
  with_type(dtype_.value_or(at::ScalarType::Undefined), [&]<class T>(std::type_identity<T>) {
    const std::optional<T> element = exactly<T>(value);
    fits = element.has_value();
    if (element && position >= 0) static_cast<T*>(data_)[position] = *element;
  });
  if (!fits) refuse_value(as_written.empty() ? c10::str(value) : std::string(as_written));
}

template void TensorReader::add(bool, std::string_view);
template void TensorReader::add(int64_t, std::string_view);
template void TensorReader::add(uint64_t, std::string_view);
template void TensorReader::add(double, std::string_view);

void TensorReader::add_number(std::string_view digits) {
  if (dtype_ && !c10::isFloatingType(*dtype_)) {
    if (int64_t integer = 0; parse_whole(digits, integer)) return add(integer, digits);
    if (uint64_t large = 0; parse_whole(digits, large)) return add(large, digits);
    if (digits.find_first_of(".eE") == std::string_view::npos) refuse_value(digits);
  }
  double real = 0;
  if (!parse_whole(digits, real)) {  // It is too small for a double, or too large.
    real = std::strtod(std::string(digits).c_str(), nullptr);
    if (std::isinf(real)) refuse_value(digits);
  }
  add(real, digits);
}

size_t TensorReader::add_floats(std::string_view text) {
  if (dtype_ != at::kFloat || !fits_in_body_) return 0;
  const char* at = skip(is_space, text.begin(), text.end());
  while (given_ < count_) {
    float element = 0;
    const char* end = read_float(at, text.end(), element);
    if (end == nullptr || end == text.end() || *end != ',') break;
    const char* next = skip(is_space, end + 1, text.end());
    if (next == text.end() || *next == ']') break;
    static_cast<float*>(data_)[next_position()] = element;
    at = next;
  }
  return at - text.begin();
}

void TensorReader::add_text(std::string_view text) {
  if (dtype_) {
    const bool is_number = c10::isFloatingType(*dtype_) &&
                           (text == "NaN" || text == "Infinity" || text == "-Infinity");
    if (!is_number) refuse_value(quote(text.substr(0, kMaxQuotedValue)));
    add_number(text);
  } else if (next_position() >= 0) {
    strings_.emplace_back(std::string(text));
  }
}

void TensorReader::read_strings(std::string_view bytes) {
  begin_array();
  uint32_t length = 0;
  while (bytes.size() >= sizeof length) {
    std::memcpy(&length, bytes.data(), sizeof length);
    if (length > bytes.size() - sizeof length) break;
    add_text(bytes.substr(sizeof length, length));
    bytes.remove_prefix(sizeof length + length);
  }
  if (!bytes.empty() || given_ != count_) {
    refuse("has the shape ", at::IntArrayRef(shape_), ", which needs ", count_,
           " strings, each a 4-byte length and then its bytes; its data does not match");
  }
}

void TensorReader::read_bytes(std::string_view bytes) {
  if (!dtype_) return read_strings(bytes);
  if (bytes.size() != this->bytes()) {
    refuse("has the shape ", at::IntArrayRef(shape_), ", which needs ", this->bytes(), " bytes of ",
           datatype_, "; its binary_data_size is ", bytes.size());
  }
  if (dtype_ == at::kBool && std::ranges::any_of(bytes, [](char c) { return (c & ~1) != 0; })) {
    refuse("has a byte other than 0 and 1, which BOOL cannot hold");
  }
  tensor_ = allocate_tensor(shape_, *dtype_);
  if (!bytes.empty()) std::memcpy(tensor_.mutable_data_ptr(), bytes.data(), bytes.size());
  given_ = count_;
}

c10::IValue TensorReader::shaped_text(const ValueSpec* spec) const {
  const bool is_nested = spec != nullptr && has_nested_text(*spec);
  if (spec != nullptr && spec->shape && spec->shape->size() > 1 &&
      (is_nested || shape_.size() > 1)) {
    const auto fits = [](int64_t size, const Dim& dim) { return size == dim.size.value_or(size); };
    if (!std::ranges::equal(shape_, *spec->shape, fits) || !fits_in_body_) {
      refuse(
          "has the shape ", at::IntArrayRef(shape_), ", expected [",
          join(*spec->shape, [](const Dim& dim) { return std::to_string(dim.size.value_or(-1)); }),
          "]");
    }
  }
  return nest_text(strings_, is_nested ? at::IntArrayRef(shape_) : at::IntArrayRef(count_));
}

c10::IValue TensorReader::finish(const ValueSpec* spec) {
  if (given_ != count_ || !is_well_nested_) {
    refuse("has the shape ", at::IntArrayRef(shape_), ", which needs ", count_,
           " values, flat or nested in that shape; its data has ", given_,
           given_ == count_ ? ", nested otherwise" : "");
  }
  return dtype_ ? c10::IValue(std::move(tensor_)) : shaped_text(spec);
}

}  // namespace jitney::protocol

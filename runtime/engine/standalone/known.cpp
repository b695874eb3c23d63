#include "runtime/engine/standalone/known.h"

#include <cmath>

#include "runtime/engine/program/promotion.h"
#include "runtime/engine/standalone/failure.h"

namespace jitney::engine::standalone {
namespace {

void collect_numbers(const Value& value, const Dims& sizes, int axis, std::vector<Value>& to) {
  const auto* list = std::get_if<ListPtr>(&value);
  require((list == nullptr) == (axis == sizes.size()), "its lists differ in depth");
  if (list == nullptr) return to.push_back(value);
  require(std::ssize((*list)->items) == sizes[axis], "its lists differ in length");
  for (const Value& item : (*list)->items) collect_numbers(item, sizes, axis + 1, to);
}

template <class T>
T element_from(const Value& number, DType dtype) {
  const double real = real_of(number);
  if (dtype == DType::boolean) return real != 0;
  if constexpr (std::is_integral_v<T>) {
    if (const auto* integer = std::get_if<int64_t>(&number)) return static_cast<T>(*integer);
    require(std::abs(real) < 0x1p63, "a number does not fit in the tensor's dtype");
    return static_cast<T>(static_cast<int64_t>(real));
  }
  return static_cast<T>(real);
}

}  // namespace

OwnedTensor::OwnedTensor(DType type, const Dims& lengths)
    : memory_(bytes_of(type, lengths) / int64_t{sizeof(float)} + 1) {
  dtype = type;
  sizes = lengths;
}

void describe_constant(Constant& constant, DType dtype, const Dims& sizes) {
  constant.dtype = dtype;
  constant.sizes = sizes;
  constant.strides =
      sizes.product() == 0 ? Dims::filled(sizes.size(), 1) : contiguous_strides(sizes);
  if (sizes.empty()) constant.scalar = real_of(read_element(dtype, constant.pin()));
}

Value read_element(DType dtype, const void* data, int64_t index) {
  return with_element_type(dtype, [&]<class T>(T) -> Value {
    const T element = static_cast<const T*>(data)[index];
    if (dtype == DType::boolean) return element != 0;
    return std::conditional_t<std::is_integral_v<T>, int64_t, double>{element};
  });
}

double real_of(const Value& number) {
  if (const auto* flag = std::get_if<bool>(&number)) return *flag ? 1 : 0;
  if (const auto* integer = std::get_if<int64_t>(&number)) return static_cast<double>(*integer);
  require(std::holds_alternative<double>(number));
  return std::get<double>(number);
}

ConstantPtr tensor_of(const Value& numbers, std::optional<DType> dtype) {
  Dims sizes;
  for (const auto* list = std::get_if<ListPtr>(&numbers); list != nullptr;) {
    sizes.push_back(std::ssize((*list)->items));
    list = sizes[-1] == 0 ? nullptr : std::get_if<ListPtr>((*list)->items.data());
  }
  std::vector<Value> flat;
  collect_numbers(numbers, sizes, 0, flat);
  if (!dtype) {
    require(!flat.empty(), "the dtype of an empty list is unknown");
    dtype = std::holds_alternative<bool>(flat[0])      ? DType::boolean
            : std::holds_alternative<int64_t>(flat[0]) ? DType::int64
                                                       : DType::float32;
  }
  require(is_known(*dtype), kUnknownDType);
  const auto tensor = std::make_shared<OwnedTensor>(*dtype, sizes);
  with_element_type(*dtype, [&]<class T>(T) {
    std::ranges::transform(flat, static_cast<T*>(tensor->data()),
                           [&](const Value& number) { return element_from<T>(number, *dtype); });
  });
  describe_constant(*tensor, *dtype, sizes);
  return tensor;
}

}  // namespace jitney::engine::standalone

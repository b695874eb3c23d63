#include "backends/torchscript/state.h"

#include <ATen/ops/empty.h>

#include "values.h"

namespace jitney::torchscript {
namespace {

using Object = c10::intrusive_ptr<c10::ivalue::Object>;

// Calls visit(path, attribute, value) for each attribute that is not a submodule.
template <class F>
void for_each_attribute(const torch::jit::Module& root, const F& visit) {
  for (const auto& [prefix, module] : root.named_modules()) {
    const c10::ClassTypePtr type = module.type();
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      const std::string& name = type->getAttributeName(slot);
      const c10::IValue value = module._ivalue()->getSlot(slot);
      if (value.isModule()) continue;
      visit(prefix.empty() ? name : c10::str(prefix, ".", name), Attribute{type.get(), name},
            value);
    }
  }
}

template <class F>
void for_each_tensor(const c10::IValue& value, const F& visit) {
  map_tensors(value, [&](const at::Tensor& tensor) {
    if (tensor.has_storage()) visit(tensor);
    return tensor;
  });
}

class StateCopier {
 public:
  StateCopier(const torch::jit::Module& module, const Attributes& written) : written_(written) {
    for_each_attribute(module, [&](const auto&, const Attribute& attribute, const auto& value) {
      if (!written.contains(attribute)) return;
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        c10::Storage& copy = storages_[tensor.storage().unsafeGetStorageImpl()];
        if (copy) return;
        copy = at::empty({0}, tensor.options().dtype(at::kByte))
                   .set_(tensor.storage())
                   .clone()
                   .storage();
      });
    });
  }

  Object copy(const Object& module) {
    Object& result = modules_[module.get()];  // A submodule may have two parents.
    if (result) return result;
    result = module->copy();
    for (size_t slot = 0; slot < module->slots().size(); ++slot) {
      const c10::IValue& value = module->getSlot(slot);
      const bool written =
          written_.contains({module->type().get(), module->type()->getAttributeName(slot)});
      if (value.isModule()) {
        result->setSlot(slot, copy(value.toObject()));
      } else if (written && value.isCustomClass()) {
        result->setSlot(slot, value.deepcopy());
      } else {
        result->setSlot(slot, map_tensors(value, [&](const at::Tensor& tensor) {
                          return rebase(tensor, written);
                        }));
      }
    }
    return result;
  }

 private:
  at::Tensor rebase(const at::Tensor& tensor, bool written) {
    if (!tensor.has_storage() || tensor.is_quantized()) return written ? tensor.clone() : tensor;
    const auto storage = storages_.find(tensor.storage().unsafeGetStorageImpl());
    if (storage == storages_.end()) return tensor;
    at::Tensor& result = tensors_[tensor.unsafeGetTensorImpl()];
    if (!result.defined()) {
      result =
          at::empty({0}, tensor.options())
              .set_(storage->second, tensor.storage_offset(), tensor.sizes(), tensor.strides());
    }
    return result;
  }

  const Attributes& written_;
  std::map<const c10::StorageImpl*, c10::Storage> storages_;
  std::map<const c10::TensorImpl*, at::Tensor> tensors_;
  std::map<const c10::ivalue::Object*, Object> modules_;
};

}  // namespace

c10::IValue copy_state(const torch::jit::Module& module, const Attributes& written) {
  if (written.empty()) return module._ivalue();
  // State made under a caller's inference mode could not be written outside it.
  const c10::InferenceMode ordinary_tensors(false);
  return StateCopier(module, written).copy(module._ivalue());
}

std::vector<std::string> attribute_paths(const torch::jit::Module& module,
                                         const Attributes& attributes) {
  std::vector<std::string> paths;
  for_each_attribute(module, [&](const std::string& path, const Attribute& attribute, const auto&) {
    if (attributes.contains(attribute)) paths.push_back(path);
  });
  return paths;
}

int64_t weight_bytes(const torch::jit::Module& module, std::vector<c10::IValue> constants) {
  for_each_attribute(module, [&](const auto&, const auto&, const c10::IValue& value) {
    constants.push_back(value);
  });
  std::set<const c10::StorageImpl*> seen;
  int64_t bytes = 0;
  for (const c10::IValue& value : constants) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (seen.insert(tensor.storage().unsafeGetStorageImpl()).second) {
        bytes += static_cast<int64_t>(tensor.storage().nbytes());
      }
    });
  }
  return bytes;
}

}  // namespace jitney::torchscript

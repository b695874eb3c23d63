#include "runtime/backends/torchscript/state.h"

#include <ATen/ops/empty.h>

#include "runtime/common/values.h"
#include "runtime/verify/inputs.h"

namespace jitney::torchscript {
namespace {

using Object = c10::intrusive_ptr<c10::ivalue::Object>;

at::Tensor bytes_of(const at::Tensor& tensor) {
  return at::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage());
}

bool have_same_bytes(const at::Tensor& a, const at::Tensor& b) {
  if (!a.has_storage() || !b.has_storage()) return true;
  return a.sizes() == b.sizes() && bytes_of(a).equal(bytes_of(b));
}

class StateCopier {
 public:
  StateCopier(const torch::jit::Module& module, const Attributes& written) : written_(written) {
    for (const auto& [path, attribute, value] : attributes_of(module)) {
      if (!written.contains(attribute)) continue;
      for (const at::Tensor& tensor : tensors_in(value)) {
        if (!tensor.has_storage()) continue;
        c10::Storage& copy = storages_[tensor.storage().unsafeGetStorageImpl()];
        if (!copy) copy = bytes_of(tensor).clone().storage();
      }
    }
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

torch::jit::Module map_parameters(const torch::jit::Module& module,
                                  const std::function<at::Tensor(const at::Tensor&)>& change) {
  const Object copy = module._ivalue()->copy();
  for (size_t slot = 0; slot < copy->slots().size(); ++slot) {
    const c10::IValue value = copy->getSlot(slot);
    if (value.isModule()) {
      copy->setSlot(slot, map_parameters(value.toModule(), change)._ivalue());
    } else if (module.type()->is_parameter(slot)) {
      copy->setSlot(slot, map_tensors(value, change));
    }
  }
  return {copy};
}

}  // namespace

std::vector<AttributeValue> attributes_of(const torch::jit::Module& module) {
  std::vector<AttributeValue> all;
  for (const auto& [prefix, part] : module.named_modules()) {
    const c10::ClassTypePtr type = part.type();
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      const std::string& name = type->getAttributeName(slot);
      const c10::IValue value = part._ivalue()->getSlot(slot);
      if (value.isModule()) continue;
      all.push_back(
          {prefix.empty() ? name : c10::str(prefix, ".", name), {type.get(), name}, value});
    }
  }
  return all;
}

std::vector<Slot> slots_of(const torch::jit::Module& module, const Attributes& attributes) {
  std::vector<Slot> slots;
  for (const torch::jit::Module& part : module.modules()) {
    const c10::ClassTypePtr type = part.type();
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      if (attributes.contains({type.get(), type->getAttributeName(slot)})) {
        slots.emplace_back(part._ivalue(), slot);
      }
    }
  }
  return slots;
}

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  map_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

const void* memory_of(const at::Tensor& tensor) {
  if (tensor.has_storage()) return tensor.storage().unsafeGetStorageImpl();
  return tensor.unsafeGetTensorImpl();
}

c10::IValue copy_state(const torch::jit::Module& module, const Attributes& written) {
  if (written.empty()) return module._ivalue();
  // State made under a caller's inference mode could not be written outside it.
  const c10::InferenceMode ordinary_tensors(false);
  return StateCopier(module, written).copy(module._ivalue());
}

torch::jit::Module with_perturbed_parameters(const torch::jit::Module& module) {
  uint64_t seed = 0;
  return map_parameters(module, [&](const at::Tensor& x) { return verify::perturbed(x, ++seed); });
}

Attributes changed_attributes(const torch::jit::Module& before, const torch::jit::Module& after,
                              const Attributes& candidates) {
  const std::vector<AttributeValue> earlier = attributes_of(before);
  const std::vector<AttributeValue> later = attributes_of(after);
  Attributes changed;
  for (size_t i = 0; i < earlier.size(); ++i) {
    if (candidates.contains(earlier[i].attribute) &&
        !std::ranges::equal(tensors_in(earlier[i].value), tensors_in(later.at(i).value),
                            have_same_bytes)) {
      changed.insert(earlier[i].attribute);
    }
  }
  return changed;
}

std::vector<std::string> attribute_paths(const torch::jit::Module& module,
                                         const Attributes& attributes) {
  std::vector<std::string> paths;
  for (const auto& [path, attribute, value] : attributes_of(module)) {
    if (attributes.contains(attribute)) paths.push_back(path);
  }
  return paths;
}

int64_t weight_bytes(const torch::jit::Module& module, std::vector<c10::IValue> constants) {
  for (const auto& [path, attribute, value] : attributes_of(module)) constants.push_back(value);
  std::set<const void*> seen;
  int64_t bytes = 0;
  for (const c10::IValue& value : constants) {
    for (const at::Tensor& tensor : tensors_in(value)) {
      if (tensor.has_storage() && seen.insert(memory_of(tensor)).second) {
        bytes += static_cast<int64_t>(tensor.storage().nbytes());
      }
    }
  }
  return bytes;
}

}  // namespace jitney::torchscript

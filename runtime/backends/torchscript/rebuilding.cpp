#include "runtime/backends/torchscript/rebuilding.h"

#include "jitney/error.h"
#include "runtime/backends/torchscript/graphs.h"
#include "runtime/backends/torchscript/state.h"
#include "runtime/common/text.h"

namespace jitney::torchscript {
namespace {

Attributes attributes_used_by(const std::vector<MethodGraph>& methods) {
  Attributes used;
  for (const MethodGraph& method : methods) {
    for (torch::jit::Node* node : nodes_of(*method.graph)) {
      for (const torch::jit::Value* output : node->outputs()) {
        if (output->type()->kind() == c10::TypeKind::InterfaceType && output->type()->is_module()) {
          fail<Error>(
              "the model picks a submodule at run time, through a module interface, so it cannot "
              "be frozen; call each submodule by its name, or trace the model");
        }
      }
      if (node->kind() == c10::prim::GetAttr || node->kind() == c10::prim::SetAttr) {
        used.emplace(node->input(0)->type()->castRaw<c10::ClassType>(), node->s(c10::attr::name));
      }
    }
  }
  return used;
}

// Copies modules and their types, with only the `used` attributes and with no methods.
class ModulePruner {
 public:
  ModulePruner(std::shared_ptr<torch::jit::CompilationUnit> unit, Attributes used)
      : unit_(std::move(unit)), used_(std::move(used)) {}

  c10::TypePtr prune_type(const c10::TypePtr& type) {
    const auto* old = type->castRaw<c10::ClassType>();
    if (old == nullptr || !old->is_module()) return type;
    c10::ClassTypePtr& pruned = types_[old];
    if (pruned) return pruned;
    pruned = c10::ClassType::create(unit_->mangle(old->name().value_or("__torch__.Module")), unit_,
                                    /*is_module=*/true);
    unit_->register_type(pruned);
    for (size_t slot = 0; slot < old->numAttributes(); ++slot) {
      const std::string& name = old->getAttributeName(slot);
      // Module::eval() sets `training` on every module.
      if (name != "training" && !used_.contains({old, name})) continue;
      pruned->addAttribute(name, prune_type(old->getAttribute(slot)), old->is_parameter(slot),
                           old->is_buffer(slot));
    }
    return pruned;
  }

  c10::IValue prune_value(const c10::IValue& value) {
    if (!value.isModule()) return value;
    const c10::ivalue::Object& old = value.toObjectRef();
    c10::IValue& pruned = modules_[&old];  // A submodule may have two parents.
    if (!pruned.isNone()) return pruned;
    const auto type = prune_type(old.type())->expect<c10::ClassType>();
    pruned = c10::ivalue::Object::create(c10::StrongTypePtr(unit_, type), type->numAttributes());
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      pruned.toObjectRef().setSlot(slot, prune_value(old.getAttr(type->getAttributeName(slot))));
    }
    return pruned;
  }

 private:
  std::shared_ptr<torch::jit::CompilationUnit> unit_;
  Attributes used_;
  std::map<const c10::ClassType*, c10::ClassTypePtr> types_;
  std::map<const c10::ivalue::Object*, c10::IValue> modules_;
};

}  // namespace

torch::jit::Module rebuild_module(const torch::jit::Module& module,
                                  const std::vector<MethodGraph>& methods) {
  // The graphs may use classes and named tuples that the old module's unit owns.
  const auto unit = module._ivalue()->compilation_unit();
  ModulePruner pruner(unit, attributes_used_by(methods));
  const torch::jit::Module rebuilt = pruner.prune_value(module._ivalue()).toModule();
  const c10::ClassTypePtr type = rebuilt.type();
  for (const auto& [schema, graph] : methods) {
    const std::shared_ptr<torch::jit::Graph> copy = graph->copy();
    copy->remapTypes([&](const c10::TypePtr& old) { return pruner.prune_type(old); });
    std::vector<c10::Argument> arguments = schema.arguments();
    arguments.insert(arguments.begin(), c10::Argument("self", type));
    torch::jit::Function* function = unit->create_function(
        c10::QualifiedName(type->annotation_str() + "." + schema.name()), copy);
    function->setSchema(schema.cloneWithArguments(std::move(arguments)));
    type->addMethod(function);
  }
  return rebuilt;
}

}  // namespace jitney::torchscript

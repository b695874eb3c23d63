#include "runtime/backends/torchscript/methods.h"

#include "jitney/error.h"
#include "runtime/backends/torchscript/graphs.h"
#include "runtime/common/text.h"

namespace jitney::torchscript {
namespace {

using torch::jit::Graph;
using torch::jit::Value;
using Path = std::vector<std::string>;

Value* insert_call(Graph& graph, torch::jit::Function& function, Value* self,
                   std::vector<Value*> arguments) {
  arguments.insert(arguments.begin(), self);
  return torch::jit::insertGraph(graph, *torch::jit::toGraphFunction(function).graph(), arguments)
      .front();
}

// What a hook returned, or `old` where that is None.
Value* unless_none(Graph& graph, Value* returned, Value* old) {
  if (returned->type()->kind() == c10::TypeKind::NoneType) return old;
  const auto* optional = returned->type()->castRaw<c10::OptionalType>();
  if (optional == nullptr) return returned;
  Value* is_none = graph.insert(c10::aten::__is__, {returned, c10::IValue()});
  torch::jit::Node* branch = graph.insertNode(graph.create(c10::prim::If, {is_none}));
  branch->addBlock()->registerOutput(old);
  torch::jit::Block* otherwise = branch->addBlock();
  const torch::jit::WithInsertPoint inside(otherwise);
  const c10::TypePtr& type = optional->getElementType();
  otherwise->registerOutput(graph.insertUncheckedCast(returned, type));
  return branch->output()->setType(
      c10::unifyTypes(old->type(), type).value_or(c10::AnyType::get()));
}

// A hook gets the arguments as a tuple, and returns None to change nothing.
Value* insert_hooked_call(Graph& graph, torch::jit::Function& forward, Value* self,
                          std::vector<Value*> arguments) {
  const auto& type = self->type()->expectRef<c10::ClassType>();
  const auto as_tuple = [&] { return graph.insertNode(graph.createTuple(arguments))->output(); };
  for (torch::jit::Function* hook : type.getForwardPreHooks()) {
    Value* changed = insert_call(graph, *hook, self, {as_tuple()});
    if (changed->type()->kind() == c10::TypeKind::TupleType) {
      arguments = graph.insertNode(graph.createTupleUnpack(changed))->outputs().vec();
    } else if (arguments.size() == 1) {
      arguments = {unless_none(graph, changed, arguments.front())};
    }
  }
  Value* result = insert_call(graph, forward, self, arguments);
  for (torch::jit::Function* hook : type.getForwardHooks()) {
    result = unless_none(graph, insert_call(graph, *hook, self, {as_tuple(), result}), result);
  }
  return result;
}

MethodGraph make_method(const torch::jit::Module& root, const Path& path,
                        torch::jit::Function& function) {
  const c10::FunctionSchema& schema = function.getSchema();
  const std::vector<c10::Argument> parameters(schema.arguments().begin() + 1,
                                              schema.arguments().end());
  const auto graph = std::make_shared<Graph>();
  Value* self = graph->addInput("self")->setType(root.type());
  std::string name;
  for (const std::string& step : path) {
    self = graph->insertGetAttr(self, step);
    name += step + ".";
  }
  std::vector<Value*> arguments;
  arguments.reserve(parameters.size());
  for (const c10::Argument& parameter : parameters) {
    arguments.push_back(graph->addInput()->setType(parameter.type()));
  }
  const bool hooked = function.name() == "forward";
  Value* result = (hooked ? insert_hooked_call : insert_call)(*graph, function, self, arguments);
  graph->registerOutput(result);
  // A hook may return another type than forward does.
  const bool retyped =
      hooked && !self->type()->expectRef<c10::ClassType>().getForwardHooks().empty();
  const c10::TypePtr returned = retyped ? result->type() : schema.returns().at(0).type();
  inline_calls(*graph);
  return {{name + function.name(), "", parameters, {c10::Argument("", returned)}}, graph};
}

// `prefix` is the path with a dot after each step.
void collect(const torch::jit::Module& root, const torch::jit::Module& module, const Path& path,
             const std::string& prefix, const std::string& requested, bool wanted,
             std::vector<MethodGraph>& methods) {
  const size_t before = methods.size();
  for (const torch::jit::Method& method : module.get_methods()) {
    if (!method.name().starts_with("__") && (wanted || prefix + method.name() == requested)) {
      methods.push_back(make_method(root, path, method.function()));
    }
  }
  wanted = wanted && methods.size() == before;
  for (const auto& [name, child] : module.named_children()) {
    const std::string inner = prefix + name + ".";
    if (!wanted && !requested.starts_with(inner)) continue;
    Path longer = path;
    longer.push_back(name);
    collect(root, child, longer, inner, requested, wanted, methods);
  }
}

}  // namespace

std::vector<MethodGraph> find_methods(const torch::jit::Module& module,
                                      const std::string& requested) {
  std::vector<MethodGraph> methods;
  collect(module, module, {}, "", requested, true, methods);
  if (methods.empty()) {
    fail<LoadError>("the module has no method to call; give it forward() and save it again");
  }
  return methods;
}

}  // namespace jitney::torchscript

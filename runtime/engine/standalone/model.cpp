#include "runtime/engine/standalone/model.h"

#include <charconv>

#include "ops/kernels/isa/features.h"
#include "runtime/engine/standalone/json.h"
#include "runtime/engine/standalone/state.h"

namespace jitney::engine::standalone {
namespace {

constexpr size_t kMaxSlots = 4'000'000;
constexpr int kMaxListDepth = 16;

class ProgramReader {
 public:
  explicit ProgramReader(Model& model) : model_(model) {}

  void read(const json::value& program) {
    for (const json::value& entry : program.at("inputs").as_array()) {
      if (!model_.inputs.emplace_back(read_port(entry)).sizes) refuse_file("an input has no shape");
    }
    for (const json::value& entry : program.at("outputs").as_array()) {
      model_.outputs.push_back(read_port(entry));
    }
    std::vector<Value> state;
    for (const json::value& entry : program.at("state").as_array()) {
      model_.state_names.emplace_back(entry.at("name").as_string());
      state.push_back(read_value(entry.at("value")));
    }
    model_.initial_state = state_block(state);
    for (const json::value& entry : program.at("constants").as_array()) {
      model_.constants.push_back(read_value(entry));
      slots_.push_back({nullptr, 0});
    }
    read_body(program.at("body"), model_.body);
    model_.slot_count = slots_.size();
    if (model_.body.parameters.size() != model_.inputs.size() ||
        model_.body.results.size() != model_.outputs.size()) {
      refuse_file("its graph does not fit its signature");
    }
    if (program.at("precision") == "bfloat16" && cpu::active_isa() >= cpu::Isa::avx512 &&
        cpu::has_feature("avx512_bf16")) {
      model_.products = kernels::Products::bfloat16;
    }
    read_check(program.at("check"));
  }

 private:
  struct Slot {
    const Body* owner;  // Null for a constant.
    size_t last_use;    // The position in its owner.
    bool is_in_scope = true;
  };

  static Port read_port(const json::value& entry) {
    const std::string_view name = entry.at("dtype").as_string();
    const auto* dtype =
        std::ranges::find(kDTypeNames, name, &std::pair<DType, std::string_view>::second);
    if (dtype == std::end(kDTypeNames)) refuse_file("an input or output has an unknown dtype");
    Port port{std::string(entry.at("name").as_string()),
              entry.at("number").as_bool(),
              dtype->first,
              std::nullopt,
              {}};
    if (entry.at("shape").is_null()) return port;
    port.sizes.emplace();
    for (const json::value& size : entry.at("shape").as_array()) {
      if (!size.is_string() && size.as_int64() < 0) refuse_file("a size is negative");
      port.sizes->push_back(size.is_string() ? -1 : size.as_int64());
      port.dimensions.emplace_back(size.is_string() ? std::string_view(size.as_string()) : "");
    }
    if (port.is_number && !port.sizes->empty()) refuse_file("a number has dimensions");
    return port;
  }

  [[nodiscard]] ConstantPtr tensor_named(const json::value& name) const {
    const auto found = model_.container.tensors.find(std::string_view(name.as_string()));
    if (found == model_.container.tensors.end()) refuse_file("a tensor is missing");
    return found->second;
  }

  static double read_real(const json::value& entry) {
    const json::string& text = entry.as_string();
    double real = 0;
    if (std::from_chars(text.begin(), text.end(), real).ptr != text.end()) {
      refuse_file("a number is malformed");
    }
    return real;
  }

  [[nodiscard]] Value read_value(const json::value& entry, int depth = 0) const {
    if (entry.is_null()) return {};
    if (entry.is_bool()) return entry.get_bool();
    if (entry.is_string()) return std::string(entry.get_string());
    if (entry.is_number()) return entry.as_int64();
    if (const json::object* object = entry.if_object()) {
      if (object->contains("float")) return read_real(entry.at("float"));
      return tensor_named(entry.at("tensor"));
    }
    if (depth >= kMaxListDepth) refuse_file("its lists are nested too deeply");
    auto list = std::make_shared<List>(List{{}, depth > 0});
    for (const json::value& item : entry.as_array()) {
      list->items.push_back(read_value(item, depth + 1));
    }
    return list;
  }

  std::vector<int> define(const json::value& numbers, const Body& owner) {
    std::vector<int> defined;
    for (const json::value& number : numbers.as_array()) {
      if (number != slots_.size()) refuse_file("its values are not numbered in order");
      if (slots_.size() >= kMaxSlots) refuse_file("it has over four million values");
      defined.push_back(static_cast<int>(slots_.size()));
      slots_.push_back({&owner, owner.statements.size()});
    }
    return defined;
  }

  // The statement that is being read, or that encloses it, is the next one of each open body.
  std::vector<int> use(const json::value& numbers) {
    std::vector<int> used;
    for (const json::value& number : numbers.as_array()) {
      Slot& slot = slots_.at(number.as_int64());
      if (!slot.is_in_scope) refuse_file("a value is used outside its block");
      if (slot.owner != nullptr) slot.last_use = slot.owner->statements.size();
      used.push_back(static_cast<int>(number.as_int64()));
    }
    return used;
  }

  void read_body(const json::value& entry, Body& body) {
    std::vector<int> own = body.parameters = define(entry.at("in"), body);
    for (const json::value& item : entry.at("ops").as_array()) {
      Statement statement = read_statement(item, body);
      own.insert(own.end(), statement.outputs.begin(), statement.outputs.end());
      body.statements.push_back(std::move(statement));
    }
    body.results = use(entry.at("out"));
    for (const int slot : own) {
      const size_t last = slots_[slot].last_use;
      (last < body.statements.size() ? body.statements[last].last_reads : body.last_reads)
          .push_back(slot);
      slots_[slot].is_in_scope = false;
    }
  }

  Statement read_statement(const json::value& entry, const Body& owner) {
    Statement statement;
    const json::object& fields = entry.as_object();
    statement.name = entry.at("op").as_string();
    if (const json::value* source = fields.if_contains("source")) {
      statement.source = source->as_string();
    }
    statement.inputs = use(entry.at("in"));
    if (const json::value* blocks = fields.if_contains("blocks")) {
      statement.bodies.resize(blocks->as_array().size());
      for (size_t i = 0; i < statement.bodies.size(); ++i) {
        read_body(blocks->at(i), statement.bodies[i]);
      }
    }
    statement.outputs = define(entry.at("out"), owner);
    if (fields.contains("state")) statement.state = entry.at("state").as_int64();
    if (!classify(statement)) refuse_file(statement.name + " has the wrong operands");
    return statement;
  }

  bool classify(Statement& s) {
    const auto fits = [](const Body& body, size_t parameters, size_t results) {
      return body.parameters.size() == parameters && body.results.size() == results;
    };
    const size_t inputs = s.inputs.size();
    const size_t outputs = s.outputs.size();
    if (s.name == "prim::If") {
      s.kind = Statement::Kind::branch;
      return inputs == 1 && s.bodies.size() == 2 && fits(s.bodies[0], 0, outputs) &&
             fits(s.bodies[1], 0, outputs);
    }
    if (s.name == "prim::Loop") {
      s.kind = Statement::Kind::loop;
      return inputs == outputs + 2 && s.bodies.size() == 1 &&
             fits(s.bodies[0], outputs + 1, outputs + 1);
    }
    if (s.name == "jitney::get_state" || s.name == "jitney::set_state") {
      const bool reads = s.name == "jitney::get_state";
      s.kind = reads ? Statement::Kind::get_state : Statement::Kind::set_state;
      return s.state < model_.state_names.size() && inputs + outputs == 1 &&
             reads == (outputs == 1) && s.bodies.empty();
    }
    s.op = find_operator(s.name);
    if (s.op.lowering == nullptr) {
      throw Failure(JITNEY_BAD_FILE, "it uses the operator " + s.name +
                                         ", which this engine lacks; upgrade the engine");
    }
    model_.writes_in_place = model_.writes_in_place || s.op.writes;
    return s.bodies.empty();
  }

  void read_check(const json::value& check) {
    if (check.is_null()) return;
    for (const json::value& name : check.at("inputs").as_array()) {
      model_.check_inputs.push_back(tensor_named(name));
    }
    for (const json::value& name : check.at("outputs").as_array()) {
      model_.check_outputs.push_back(tensor_named(name));
    }
    model_.check_tolerance = read_real(check.at("tolerance"));
    if (model_.check_inputs.size() != model_.inputs.size() ||
        model_.check_outputs.size() != model_.outputs.size()) {
      refuse_file("its check does not fit its signature");
    }
    for (const auto* tensors : {&model_.check_inputs, &model_.check_outputs}) {
      for (const ConstantPtr& tensor : *tensors) std::ignore = tensor->pin();
    }
  }

  Model& model_;
  std::vector<Slot> slots_;
};

}  // namespace

Model::Model(Container file) : container(std::move(file)) {
  const auto text = container.metadata.extract("program");
  if (text.empty()) refuse_file("it has no program");
  reading_json(text.mapped(),
               [&](const json::value& program) { ProgramReader(*this).read(program); });
}

}  // namespace jitney::engine::standalone

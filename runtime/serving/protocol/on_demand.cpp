#include "runtime/serving/protocol/on_demand.h"

#include "runtime/common/text.h"
#include "runtime/serving/protocol/inference.h"
#include "runtime/serving/protocol/memory.h"
#include "runtime/serving/protocol/responses.h"

namespace jitney::protocol {

decltype(Request::header) copy_of_headers(const Request& request) {
  std::map<std::string_view, std::string> copies;
  for (const char* name : kInferenceHeaders) {
    if (const auto value = request.header(name)) copies[name] = *value;
  }
  return [copies = std::move(copies)](std::string_view name) -> std::optional<std::string_view> {
    const auto found = copies.find(name);
    if (found == copies.end()) return std::nullopt;
    return found->second;
  };
}

OnDemand::OnDemand(const ServerOptions& options, std::shared_ptr<serving::MemoryBudget> budget,
                   Resume resume)
    : options_(options),
      budget_(std::move(budget)),
      resume_(std::move(resume)),
      loader_({.workers = 1, .max_jobs = SIZE_MAX}) {}

bool OnDemand::hold(const std::string& model, bool is_loaded, Request& request,
                    Exchange& exchange) {
  const std::scoped_lock lock(mutex_);
  const auto found = held_.find(model);
  if (found == held_.end() && is_loaded) return false;
  if (found != held_.end() && found->second.size() >= options_.max_queue_requests) {
    fail<Overloaded>("the queue is full while the model loads; try again shortly");
  }
  auto memory = std::make_unique<serving::Reservation>(budget_);
  reserve(*memory, kRequestOverhead + request.body.size());
  if (found == held_.end()) loader_.submit([this, model] { load_and_resume(model); });
  request.header = copy_of_headers(request);
  request.defer_flush = false;
  held_[model].push_back({std::move(request), std::move(exchange), std::move(memory)});
  return true;
}

std::vector<OnDemand::Held> OnDemand::take(const std::string& model) {
  const std::scoped_lock lock(mutex_);
  std::vector<Held> requests = std::exchange(held_[model], {});
  if (requests.empty()) held_.erase(model);
  return requests;
}

std::exception_ptr OnDemand::load(const std::string& model) const {
  try {
    options_.load_on_demand(model);
  } catch (const std::exception&) {
    return std::current_exception();
  }
  return nullptr;
}

void OnDemand::load_then(const std::string& model, std::function<void(std::exception_ptr)> next) {
  loader_.submit([this, model, next = std::move(next)] { next(load(model)); });
}

void OnDemand::load_and_resume(const std::string& model) {
  const std::exception_ptr failure = load(model);
  for (std::vector<Held> requests; !(requests = take(model)).empty();) {
    for (auto& [request, exchange, memory] : requests) {
      memory.reset();
      exchange.phases.load = exchange.elapsed();
      failure ? exchange.answer(error_response(failure))
              : resume_(std::move(request), std::move(exchange));
    }
  }
}

}  // namespace jitney::protocol

#include "runtime/serving/scheduling/sequences.h"

#include "runtime/common/text.h"

namespace jitney::serving {

void Sequences::enter(const CallOptions& call, const Model& model, const QueueOptions& limits,
                      const std::function<void(std::shared_ptr<Sequence>)>& admit) {
  const std::scoped_lock lock(mutex_);
  const std::string& id = *call.sequence;
  const auto now = Clock::now();
  // A sequence is not idle while a waiting or running call holds it.
  const auto expired = [&](const auto& entry) {
    return entry.second.use_count() == 1 &&
           now - entry.second->last_used.load() > limits.sequence_idle;
  };
  if (now >= next_purge_ || open_.size() >= limits.max_sequences) {
    std::erase_if(open_, expired);
    next_purge_ = now + std::chrono::seconds(1);
  }
  const auto found = open_.find(id);
  if (!call.sequence_start && (found == open_.end() || expired(*found))) {
    fail<InputError>("the sequence '", id, "' has not begun, has ended, or was idle for over ",
                     std::chrono::duration<double>(limits.sequence_idle).count(),
                     " s and lost its state; begin it with sequence_start");
  }
  if (found == open_.end() && !call.sequence_end && open_.size() >= limits.max_sequences) {
    fail<Overloaded>(limits.max_sequences, " sequences are open, which is the limit; end one, or ",
                     "raise --max-sequences");
  }
  const auto sequence = call.sequence_start ? std::make_shared<Sequence>(model) : found->second;
  admit(sequence);
  sequence->last_used = now;
  if (call.sequence_end) {
    open_.erase(id);
  } else {
    open_[id] = sequence;
  }
}

}  // namespace jitney::serving

// A request for one served model, from its arrival to its reply, whichever route it came by.
#pragma once

#include "runtime/serving/protocol/compression.h"
#include "runtime/serving/protocol/exchange.h"
#include "runtime/serving/servables/catalog.h"

namespace jitney::protocol {

class RoutedCall : public serving::QueuedCall {
 public:
  RoutedCall(std::shared_ptr<const serving::Servable> model, Exchange own,
             std::shared_ptr<Reservation> reserved);
  RoutedCall(const RoutedCall&) = delete;
  RoutedCall& operator=(const RoutedCall&) = delete;
  ~RoutedCall() override { end_use(); }

  // Answers a call that was never queued. Call this in the block that has caught `error`.
  void refuse(const std::exception& error);
  // Adds the call's tokens to its reservation. Throws Overloaded and HttpError.
  void reserve_for_texts();

  std::shared_ptr<const serving::Servable> served;
  Exchange exchange;
  std::shared_ptr<Reservation> memory;  // For the body, then the inputs, and then the reply.
  Encoding reply_encoding = Encoding::identity;

 protected:
  // The version that answers, which for a sequence is the one that it began on.
  [[nodiscard]] int64_t version() const;
  void respond_with_answer(Response response);
  void fail(const std::exception_ptr& error) override;
  void deliver() override { exchange.send(); }

 private:
  // Makes the reply, and has `memory` cover it.
  virtual Response encode(const Model& model, const c10::IValue& result) = 0;

  void succeed(const Model& model, c10::IValue result, bool shared) override;
  void respond(Response response);
  void end_use();

  bool is_in_use_ = true;
};

}  // namespace jitney::protocol

// Finds out whether a model has a mask under which padding changes no answer.
#pragma once

#include "runtime/model/padding.h"

namespace jitney {

// Tries each input of the shape [batch, length] as the mask. A mask passes if the rows of padded
// batches get their lone answers, whether the padding holds zeros or other data. The model has no
// state, and takes `example`.
std::optional<Padding> find_padding(const Model& model, const NamedValues& example);

}  // namespace jitney

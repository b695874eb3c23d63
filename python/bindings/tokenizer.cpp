#include "python/bindings/tokenizer.h"

#include <pybind11/stl.h>

#include "python/bindings/gil.h"

namespace jitney::python {
namespace {

class HostedTokenizer : public Tokenizer {
 public:
  explicit HostedTokenizer(const py::object& tokenizer)
      : encode_(share(tokenizer.attr("encode"))) {}

  [[nodiscard]] Tokens encode(std::string_view text,
                              std::optional<std::string_view> text_pair) const override {
    return in_python([&] {
      const py::object encoding = (*encode_)(text, text_pair);
      const auto ids = encoding.attr("ids").cast<std::vector<int32_t>>();
      const auto types = encoding.attr("type_ids").cast<std::vector<uint8_t>>();
      const auto sources = encoding.attr("sequence_ids").cast<std::vector<std::optional<int>>>();
      Tokens tokens(ids.size());
      for (size_t i = 0; i < ids.size(); ++i) {
        tokens[i] = {ids[i], types[i],
                     !sources[i]       ? Token::Source::special
                     : sources[i] == 0 ? Token::Source::text
                                       : Token::Source::text_pair};
      }
      return tokens;
    });
  }

 private:
  std::shared_ptr<py::object> encode_;
};

}  // namespace

std::shared_ptr<const Tokenizer> tokenizer_of(const py::object& tokenizer) {
  return std::make_shared<HostedTokenizer>(tokenizer);
}

}  // namespace jitney::python

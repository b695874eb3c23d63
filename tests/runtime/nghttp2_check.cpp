// Compiles only if jitney's declarations of libnghttp2 agree with its header in layout and values.
#include <nghttp2/nghttp2.h>

#include <array>
#include <cstddef>

#include "runtime/serving/grpc/nghttp2.h"

namespace jitney::grpc::h2 {
namespace {

template <class Result, class... Parameters>
constexpr auto sizes_in(Result (*)(Parameters...)) {
  using Sized = std::conditional_t<std::is_void_v<Result>, char, Result>;
  return std::array{sizeof(Sized), sizeof(Parameters)...};
}

template <class Ours, class Theirs>
constexpr bool kAgree = sizes_in(Ours{}) == sizes_in(Theirs{});

#define JITNEY_COMPARE(name, result, parameters) \
  static_assert(kAgree<decltype(Library::name), decltype(&nghttp2_##name)>);
JITNEY_NGHTTP2_FUNCTIONS(JITNEY_COMPARE)

static_assert(kAgree<OnFrame*, nghttp2_on_frame_recv_callback>);
static_assert(kAgree<OnHeader*, nghttp2_on_header_callback>);
static_assert(kAgree<OnData*, nghttp2_on_data_chunk_recv_callback>);
static_assert(kAgree<OnClose*, nghttp2_on_stream_close_callback>);
static_assert(kAgree<decltype(DataSource::read), nghttp2_data_source_read_callback>);

static_assert(offsetof(FrameHead, stream) == offsetof(nghttp2_frame_hd, stream_id));
static_assert(offsetof(FrameHead, type) == offsetof(nghttp2_frame_hd, type));
static_assert(offsetof(FrameHead, flags) == offsetof(nghttp2_frame_hd, flags));
static_assert(offsetof(Header, value_length) == offsetof(nghttp2_nv, valuelen));
static_assert(sizeof(Header) == sizeof(nghttp2_nv));
static_assert(sizeof(Setting) == sizeof(nghttp2_settings_entry));
static_assert(offsetof(DataSource, read) == offsetof(nghttp2_data_provider, read_callback));

static_assert(kData == NGHTTP2_DATA && kHeaders == NGHTTP2_HEADERS);
static_assert(kEndStream == NGHTTP2_FLAG_END_STREAM);
static_assert(kEndOfData == NGHTTP2_DATA_FLAG_EOF);
static_assert(kTrailersFollow == NGHTTP2_DATA_FLAG_NO_END_STREAM);
static_assert(kNoError == NGHTTP2_NO_ERROR && kCancel == NGHTTP2_CANCEL);
static_assert(kMaxStreams == NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS);
static_assert(kInitialWindow == NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE);
static_assert(kMaxFrame == NGHTTP2_SETTINGS_MAX_FRAME_SIZE);
static_assert(kDeferred == NGHTTP2_ERR_DEFERRED);
static_assert(kCallbackFailure == NGHTTP2_ERR_CALLBACK_FAILURE);

}  // namespace
}  // namespace jitney::grpc::h2

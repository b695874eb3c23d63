// The part of libnghttp2's stable interface that jitney calls. The library is opened with dlopen,
// so neither the build nor a server without gRPC needs it. tests/runtime/nghttp2_check.cpp compares
// these declarations with its header.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string_view>

namespace jitney::grpc::h2 {

struct Session;
struct Callbacks;
struct Option;

constexpr uint8_t kData = 0, kHeaders = 1;                             // Frame types.
constexpr uint8_t kEndStream = 1;                                      // A frame's flag.
constexpr uint32_t kEndOfData = 1, kTrailersFollow = 2;                // Flags of a DataSource.
constexpr uint32_t kNoError = 0, kCancel = 8;                          // HTTP/2's error codes.
constexpr int32_t kMaxStreams = 3, kInitialWindow = 4, kMaxFrame = 5;  // Settings.
constexpr int kDeferred = -508, kCallbackFailure = -902;

// Every kind of frame begins with this.
struct FrameHead {
  size_t length;
  int32_t stream;
  uint8_t type, flags, reserved;
};

struct Header {
  Header(std::string_view key, std::string_view text)
      : name(key.data()), value(text.data()), name_length(key.size()), value_length(text.size()) {}

  const char *name, *value;
  size_t name_length, value_length;
  uint8_t flags = 0;
};

struct Setting {
  int32_t id;
  uint32_t value;
};

struct DataSource {
  void* source;
  ssize_t (*read)(Session*, int32_t stream, char* to, size_t room, uint32_t* flags, void* source,
                  void* user);
};

using OnFrame = int(Session*, const FrameHead*, void* user);
using OnHeader = int(Session*, const FrameHead*, const char* name, size_t, const char* value,
                     size_t, uint8_t flags, void* user);
using OnData = int(Session*, uint8_t flags, int32_t stream, const char*, size_t, void* user);
using OnClose = int(Session*, int32_t stream, uint32_t error, void* user);

// Each name follows "nghttp2_" in the library.
#define JITNEY_NGHTTP2_FUNCTIONS(X)                                                      \
  X(session_callbacks_new, int, (Callbacks**))                                           \
  X(session_callbacks_set_on_begin_headers_callback, void, (Callbacks*, OnFrame*))       \
  X(session_callbacks_set_on_header_callback, void, (Callbacks*, OnHeader*))             \
  X(session_callbacks_set_on_frame_recv_callback, void, (Callbacks*, OnFrame*))          \
  X(session_callbacks_set_on_frame_send_callback, void, (Callbacks*, OnFrame*))          \
  X(session_callbacks_set_on_data_chunk_recv_callback, void, (Callbacks*, OnData*))      \
  X(session_callbacks_set_on_stream_close_callback, void, (Callbacks*, OnClose*))        \
  X(option_new, int, (Option**))                                                         \
  X(option_set_no_auto_window_update, void, (Option*, int))                              \
  X(session_server_new2, int, (Session**, const Callbacks*, void*, const Option*))       \
  X(session_del, void, (Session*))                                                       \
  X(session_mem_recv, ssize_t, (Session*, const char*, size_t))                          \
  X(session_mem_send, ssize_t, (Session*, const char**))                                 \
  X(session_want_read, int, (Session*))                                                  \
  X(session_want_write, int, (Session*))                                                 \
  X(session_consume_connection, int, (Session*, size_t))                                 \
  X(session_consume_stream, int, (Session*, int32_t, size_t))                            \
  X(session_resume_data, int, (Session*, int32_t))                                       \
  X(session_set_local_window_size, int, (Session*, uint8_t, int32_t, int32_t))           \
  X(session_get_stream_remote_close, int, (Session*, int32_t))                           \
  X(session_get_last_proc_stream_id, int32_t, (Session*))                                \
  X(session_get_outbound_queue_size, size_t, (Session*))                                 \
  X(submit_settings, int, (Session*, uint8_t, const Setting*, size_t))                   \
  X(submit_response, int, (Session*, int32_t, const Header*, size_t, const DataSource*)) \
  X(submit_trailer, int, (Session*, int32_t, const Header*, size_t))                     \
  X(submit_rst_stream, int, (Session*, uint8_t, int32_t, uint32_t))                      \
  X(submit_shutdown_notice, int, (Session*))                                             \
  X(submit_goaway, int, (Session*, uint8_t, int32_t, uint32_t, const char*, size_t))

struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define JITNEY_DECLARE(name, result, parameters) result(*name) parameters;
  JITNEY_NGHTTP2_FUNCTIONS(JITNEY_DECLARE)
#undef JITNEY_DECLARE
};

// Throws Error if the library is not installed.
const Library& nghttp2();

}  // namespace jitney::grpc::h2
